"""Attention masks and relative distances, which training and the ring KV cache both use."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

# The score added to a masked key. Unlike -inf, it leaves a fully masked padding row finite, and it
# fits in FP16.
MASKED = -10_000.0


class Positions(NamedTuple):
    """Positions in a stream, as a chunk and an offset in its block, each [slots or 1, count]."""

    chunk: Tensor
    offset: Tensor


class AttentionMask(NamedTuple):
    """The distance and the mask for each query and key, each [slots or 1, 1, queries, keys]."""

    distance: Tensor  # an index into the position table
    additive: Tensor | None  # added to the scores: 0, or MASKED

    def rows(self, queries: slice) -> "AttentionMask":
        """Return the mask for a slice of the queries."""
        additive = None if self.additive is None else self.additive[:, :, queries]
        return AttentionMask(self.distance[:, :, queries], additive)


@dataclass(frozen=True)
class Layout:
    """Describes a stack's sequence: a prefix, and then one block of positions for each chunk.

    The prefix holds the reference. It is padded on its left, and always stays visible. Of the
    blocks, a query attends only to the latest `blocks`.
    """

    block: int  # positions for each chunk
    blocks: int = 1  # chunks in the attention window, the current one included
    prefix: int = 0  # positions in the prefix, its padding included
    causal: bool = True  # otherwise a query sees all of its own block

    @property
    def capacity(self) -> int:
        """The number of positions that the KV cache holds."""
        return self.prefix + self.blocks * self.block

    @property
    def distances(self) -> range:
        """The range of query-minus-key distances that can occur between visible positions."""
        return range(0 if self.causal else 1 - self.block, self.capacity)

    @property
    def bidirectional(self) -> int:
        """The number of positions at the front of a block that all of its queries can see."""
        return 0 if self.causal else self.block

    def positions(self, count: int, device: torch.device) -> Positions:
        """Return the first `count` positions of a stream, after the prefix."""
        index = torch.arange(count, device=device)[None]
        return Positions(index // self.block, index % self.block)

    def ring_positions(self, chunk: Tensor) -> Positions:
        """Return the position in each row of the ring while `chunk` [slots] is being processed.

        With 3 blocks, the ring holds chunks (3, 4, 2) during chunk 4. During chunk 1 it holds (0,
        1, -1), where -1 is a block that has not been written yet.
        """
        block, offset = self.positions(self.blocks * self.block, chunk.device)
        age = (chunk[:, None] + (self.blocks - block)) % self.blocks
        return Positions(chunk[:, None] - age, offset)

    def attention_mask(
        self,
        queries: Positions,
        keys: Positions,
        prefix_length: Tensor | None,
        padding: Tensor | int,
    ) -> AttentionMask:
        """Return the distances and the mask from `queries` to the prefix followed by `keys`.

        `prefix_length` [slots] counts the prefix's real positions, and is None if there is no
        prefix. The first `padding` positions of chunk 0 are masked.
        """
        chunk, offset = queries.chunk[:, :, None], queries.offset[:, :, None]
        key_chunk, key_offset = keys.chunk[:, None], keys.offset[:, None]
        oldest = (chunk - (self.blocks - 1)).clamp(min=0)
        distance = (chunk - key_chunk) * self.block + (offset - key_offset)
        visible = (key_chunk >= oldest) & (distance >= 0 if self.causal else key_chunk <= chunk)
        visible = visible & (keys.chunk * self.block + keys.offset >= padding)[:, None]
        mask = torch.where(visible, 0.0, MASKED)
        if prefix_length is not None:
            # Counted as if the oldest kept chunk followed the prefix, so distances stay bounded.
            from_end = torch.arange(self.prefix, 0, -1, device=chunk.device)
            distance = torch.cat([(chunk - oldest) * self.block + offset + from_end, distance], 2)
            prefix_mask = torch.where(from_end <= prefix_length[:, None, None], 0.0, MASKED)
            rows = (prefix_mask.shape[0], mask.shape[1], -1)
            mask = torch.cat([prefix_mask.expand(rows), mask.expand(rows)], 2)
        index = (distance - self.distances.start).clamp(0, len(self.distances) - 1)
        return AttentionMask(index[:, None], mask[:, None])


class AttentionWindow(NamedTuple):
    """The keys that a pass attends to, as a few numbers that the CPU kernels use for a mask.

    Each number is an integer or a tensor [slots].
    """

    layout: Layout
    chunk: Tensor | int
    offset: Tensor | int  # of the pass's first position, within its block
    prefix_length: Tensor | int
    padding: Tensor | int
    bidirectional: int  # positions at the front of the block that all of its queries see

    @property
    def distances(self) -> range:
        """The range of query-minus-key distances that this pass can need."""
        causal = isinstance(self.bidirectional, int) and not self.bidirectional
        return replace(self.layout, causal=causal).distances
