"""Attention over a whole sequence at once, for training, enrolment and the parity check."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from streamtse.model.cache.layout import AttentionWindow, Layout
from streamtse.model.layers.stack import Attention, Heads, relative_attention


class Prefix(NamedTuple):
    """The keys and values that one stack computed for a reference."""

    layers: list[tuple[Tensor, Tensor]]  # keys and values, [slots, heads, positions, head_width]
    length: Tensor  # [slots], the number of real positions, which follow the padding


class WholeSequence:
    """A `Memory` over all of `x` [slots, positions, width], with no KV cache.

    It masks as a stream with this layout would, and collects the keys and values in `layers`.
    """

    def __init__(
        self, layout: Layout, x: Tensor, prefix: Prefix | None = None, padding: Tensor | int = 0
    ) -> None:
        if prefix:
            # Training may pad its references less than a stream does.
            layout = replace(layout, prefix=prefix.layers[0][0].shape[2])
        positions = layout.positions(x.shape[1], x.device)
        self._mask = layout.attention_mask(
            positions, positions, prefix.length if prefix else None, padding
        )
        self.layers: list[tuple[Tensor, Tensor]] = []
        self._layout, self._prefix = layout, prefix
        self.attention_window = AttentionWindow(
            layout, 0, 0, prefix.length if prefix else 0, padding, layout.bidirectional
        )
        self._present = (torch.arange(x.shape[1], device=x.device)[None] >= padding)[:, :, None]

    def attend(self, layer: int, attention: Attention, heads: Heads, queries: slice) -> Tensor:
        """Implement `Memory.attend`, over the prefix and the sequence."""
        self.layers.append((heads.key, heads.value))
        if self._prefix:
            key, value = self._prefix.layers[layer]
            heads = heads._replace(
                key=torch.cat([key, heads.key], 2), value=torch.cat([value, heads.value], 2)
            )
        table = attention.position_table(self._layout.distances)
        return relative_attention(heads, table, self._mask.rows(queries))

    def with_history(self, layer: int, x: Tensor, length: int) -> Tensor:
        """Implement `Memory.with_history`. The history of a whole sequence is zeros."""
        return F.pad(x * self._present, (0, 0, length, 0))
