"""Who attends to whom, and at what distance. Training and the ring cache share this rule."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

# Not -inf: this fits FP16, and a padding row that sees nothing stays finite.
HIDDEN = -10_000.0


class Positions(NamedTuple):
    """Positions in a stream, each as (chunk, offset in that chunk's block). [slots or 1, count]"""

    chunk: Tensor
    offset: Tensor


class AttentionMask(NamedTuple):
    """What each query sees of each key. [slots or 1, 1, queries, keys]"""

    distance: Tensor  # an index into the position table
    mask: Tensor | None  # added to the scores

    def rows(self, queries: slice) -> "AttentionMask":
        mask = None if self.mask is None else self.mask[:, :, queries]
        return AttentionMask(self.distance[:, :, queries], mask)


@dataclass(frozen=True)
class Layout:
    """A pinned prefix, padded on its left, then one block of places for each chunk."""

    block: int
    blocks: int = 1  # chunks in sight, the current one included
    prefix: int = 0
    causal: bool = True  # otherwise a query sees all of its own block

    @property
    def capacity(self) -> int:
        return self.prefix + self.blocks * self.block

    @property
    def distances(self) -> range:
        """Every query-minus-key distance that can be visible."""
        return range(0 if self.causal else 1 - self.block, self.capacity)

    @property
    def seen(self) -> int:
        return 0 if self.causal else self.block

    def places(self, count: int, device: torch.device) -> Positions:
        """The first `count` places of a stream."""
        index = torch.arange(count, device=device)[None]
        return Positions(index // self.block, index % self.block)

    def ring_positions(self, chunk: Tensor) -> Positions:
        """What each row of the ring holds while `chunk` [slots] is being processed.

        With 3 blocks, chunk 4 finds chunks (3, 4, 2). Chunk 1 finds (0, 1, -1): -1 is unwritten.
        """
        block, offset = self.places(self.blocks * self.block, chunk.device)
        age = (chunk[:, None] + (self.blocks - block)) % self.blocks
        return Positions(chunk[:, None] - age, offset)

    def view(
        self,
        queries: Positions,
        keys: Positions,
        prefix_length: Tensor | None,
        padding: Tensor | int,
    ) -> AttentionMask:
        """Relate queries to [prefix, keys]. The first `padding` places of chunk 0 are empty."""
        chunk, offset = queries.chunk[:, :, None], queries.offset[:, :, None]
        key_chunk, key_offset = keys.chunk[:, None], keys.offset[:, None]
        oldest = (chunk - (self.blocks - 1)).clamp(min=0)
        distance = (chunk - key_chunk) * self.block + (offset - key_offset)
        visible = (key_chunk >= oldest) & (distance >= 0 if self.causal else key_chunk <= chunk)
        visible = visible & (keys.chunk * self.block + keys.offset >= padding)[:, None]
        mask = torch.where(visible, 0.0, HIDDEN)
        if prefix_length is not None:
            # Counted as if the oldest kept chunk followed the prefix, so distances stay bounded.
            from_end = torch.arange(self.prefix, 0, -1, device=chunk.device)
            distance = torch.cat([(chunk - oldest) * self.block + offset + from_end, distance], 2)
            prefix_mask = torch.where(from_end <= prefix_length[:, None, None], 0.0, HIDDEN)
            rows = (prefix_mask.shape[0], mask.shape[1], -1)
            mask = torch.cat([prefix_mask.expand(rows), mask.expand(rows)], 2)
        index = (distance - self.distances.start).clamp(0, len(self.distances) - 1)
        return AttentionMask(index[:, None], mask[:, None])


class AttentionWindow(NamedTuple):
    """A pass's view in a few numbers, each one or [slots], for kernels that need no mask."""

    layout: Layout
    chunk: Tensor | int
    offset: Tensor | int  # of its first place, in its block
    prefix_length: Tensor | int
    padding: Tensor | int
    seen: int  # places at the front of the block that all of its queries see

    @property
    def distances(self) -> range:
        causal = isinstance(self.seen, int) and not self.seen
        return replace(self.layout, causal=causal).distances
