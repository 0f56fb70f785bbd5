"""A stack's memory over a passage whose length is not known until run time."""

from collections.abc import Mapping

import torch
from torch import Tensor

from streamtse.model.layout import HIDDEN, View
from streamtse.model.ring import CachePass, Ring
from streamtse.model.stack import Attention, Heads


class Passage(CachePass):
    """One pass over all of `x`. Places from `causal_from` on are hidden from those before them.

    Given a `state`, it also fills the front of the caches, for `next_place` to go on from.
    """

    def __init__(
        self, ring: Ring, x: Tensor, causal_from: int | None = None,
        state: Mapping[str, Tensor] | None = None,
    ) -> None:  # fmt: skip
        count, zero, mask = x.shape[1], -ring.layout.distances.start, None
        place = torch.arange(count, device=x.device)
        distance = (place[:, None] - place)[None, None]
        if causal_from is not None:
            mask = torch.where((distance >= 0) | (place < causal_from), 0.0, HIDDEN)
        view = View(distance + (count - 1), mask, slice(zero - count + 1, zero + count))
        super().__init__(
            ring, state or {}, view, torch.zeros(1, dtype=torch.int64, device=x.device)
        )

    def attend(self, layer: int, attention: Attention, heads: Heads, queries: slice) -> Tensor:
        cached = self._ring.layers[layer]
        packed = cached.pack(heads.key, heads.value)
        if self._state:
            self._store(layer, packed)
        return cached(heads, packed, self._view.rows(queries))


def next_place(ring: Ring, state: Mapping[str, Tensor]) -> CachePass:
    """A pass over the one place after the `length` that the caches hold."""
    rows, zero = state[f"{ring.name}.0.value"].shape[2], -ring.layout.distances.start
    length = state["length"]
    distance = length[:, None, None, None] - torch.arange(rows, device=length.device)
    mask = torch.where(distance >= 0, 0.0, HIDDEN)
    return CachePass(
        ring, state, View(distance.clamp(min=0), mask, slice(zero, zero + rows)), length
    )
