"""The prefill and the decode step, for a segment whose length is not known until run time."""

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor

from streamtse.model.cache.layout import MASKED, AttentionMask, AttentionWindow
from streamtse.model.cache.ring import CachePass, Ring, Tensors
from streamtse.model.layers.stack import EVERY, Attention, Heads


class Prefill(CachePass):
    """One pass over all of `x` [slots, positions, inputs].

    Attention is bidirectional before `causal_from` and causal from there on. With None, it is
    bidirectional throughout. The queries are processed in `parts` groups. Given a `state`, the pass
    also fills the front of the KV caches, for `DecodeStep` to continue from.
    """

    def __init__(
        self,
        ring: Ring,
        x: Tensor,
        parts: int = 1,
        causal_from: int | None = None,
        state: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__(ring, state or {})
        self._start = torch.zeros(1, dtype=torch.int64, device=x.device)
        self._count, self._causal_from = x.shape[1], causal_from
        bidirectional = self._count if causal_from is None else causal_from
        self.attention_window = AttentionWindow(ring.layout, 0, 0, 0, 0, bidirectional)
        self._borders = [self._count * part // parts for part in range(parts + 1)]
        self._masks = [self._mask_and_span(*ends) for ends in itertools.pairwise(self._borders)]

    def _mask_and_span(self, first: int, end: int) -> tuple[AttentionMask, slice]:
        """Return the mask for queries `first` to `end`, and their slice of the position table."""
        count, device, mask = self._count, self._start.device, None
        key = torch.arange(count, device=device)
        distance = ((torch.arange(end - first, device=device) + first)[:, None] - key)[None, None]
        if self._causal_from is not None:
            mask = torch.where((distance >= 0) | (key < self._causal_from), 0.0, MASKED)
        min_distance = first - count + 1
        return AttentionMask(distance - min_distance, mask), self._ring.span(min_distance, end)

    def attend(self, layer: int, attention: Attention, heads: Heads, queries: slice) -> Tensor:
        """Implement `Memory.attend`, over the keys of this pass alone."""
        cached = self._ring.layers[layer]
        packed = cached.pack(heads.key, heads.value)
        if self.state:
            self._store(layer, packed)
        if queries is not EVERY:  # then the queries are the last few positions
            mask, span = self._mask_and_span(
                self._count - heads.content_query.shape[2], self._count
            )
            return cached(heads, packed | cached.tables(span), mask)
        attended = []
        for ends, (mask, span) in zip(itertools.pairwise(self._borders), self._masks, strict=True):
            content, position = (query[:, :, slice(*ends)] for query in heads[:2])
            part = heads._replace(content_query=content, position_query=position)
            attended.append(cached(part, packed | cached.tables(span), mask))
        return torch.cat(attended, 2)


def step_tables(ring: Ring, rows: int) -> Tensors:
    """Slice each layer's position tables to fit a KV cache of `rows` positions.

    This is done once for a segment, so that its decode steps need not repeat it.
    """
    return {
        f"{ring.name}.{layer}.{part}": table[None]
        for layer, cached in enumerate(ring.layers)
        for part, table in cached.tables(ring.span(0, rows - 1)).items()
    }


class DecodeStep(CachePass):
    """One pass over the last generated frame, which follows the prefill's `length` positions."""

    def __init__(
        self, ring: Ring, state: Mapping[str, Tensor], tables: Mapping[str, Tensor]
    ) -> None:
        super().__init__(ring, state)
        self._start = state["length"] + (state["frame"] - 1).clamp(min=0)
        self.attention_window = AttentionWindow(ring.layout, 0, self._start, 0, 0, 0)
        fixed = ring.layers[0].fixed_rows
        count = ring.layout.capacity if fixed else state[f"{ring.name}.0.value"].shape[2]
        rows = torch.arange(count, device=self._start.device)
        distance = self._start[:, None, None, None] - rows
        self._mask = AttentionMask(distance.clamp(min=0), torch.where(distance >= 0, 0.0, MASKED))
        self._tables = tables

    def attend(self, layer: int, attention: Attention, heads: Heads, queries: slice) -> Tensor:
        """Implement `Memory.attend`, appending one position to the KV cache."""
        cached = self._ring.layers[layer]
        tables = {k: self._tables[f"{self._ring.name}.{layer}.{k}"] for k in cached.table_parts}
        return cached(
            heads, self._store(layer, cached.pack(heads.key, heads.value)) | tables, self._mask
        )
