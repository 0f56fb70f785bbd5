"""Steps for the families that read a whole segment at once, and then generate its tokens.

Segments differ in length, so these graphs have dynamic axes. A prefill fills the KV cache from the
front, and each decode step appends one position.
"""

from typing import Any

import torch
from torch import Tensor

from streamtse.chunking import DynamicAxis
from streamtse.model.cache.layout import Layout
from streamtse.model.cache.prefill import DecodeStep, Prefill, step_tables
from streamtse.model.cache.ring import CachedAttention, Ring, Tensors
from streamtse.model.codecs.level import levelled_segment
from streamtse.model.layers.stack import LAST
from streamtse.model.steps import State, Steps, at_frame

EXTRA_POSITIONS = 4  # three markers, and the spare distance of `Ring.span`
# The length of segment that TensorRT tunes its engines for.
TYPICAL_SECONDS = 5


class SegmentSteps(Steps):
    """Provides the prefill, the decode step and the dynamic axes that these families share.

    Bundles store these names: the buffer "spoken" holds the generated tokens of the last stage to
    finish, and the size "rows" is the number of positions in a KV cache.
    """

    def __init__(self, model: Any, chunking: Any, attention: type[CachedAttention]) -> None:
        super().__init__(model, chunking)
        self.attention = attention

    def _ring(self, stack: str, positions: int) -> Ring:
        """Describe a stack's KV cache as a ring with a single block, which never wraps."""
        layout = Layout(positions + 1, causal=False)
        return Ring(stack, self.model.get_submodule(stack), layout, self.attention)

    def _declare(self, maxima: dict[str, int], cached: list[Ring], hop: int) -> None:
        """Record each dynamic size's range, and the dynamic axes that every family has."""
        self.cached = cached
        if not self.attention.fixed_rows:
            maxima = maxima | {"rows": cached[0].layout.capacity}
            for name in self.caches(1):
                axis = self.attention.row_axis(name.rpartition(".")[2])
                self.dynamic_axes[name] = DynamicAxis(axis, "rows")
            for ring in cached:
                self.dynamic_axes |= dict.fromkeys(step_tables(ring, 2), DynamicAxis(3, "rows"))
        typical_share = min(TYPICAL_SECONDS / self.chunking.context_seconds, 1)
        self.sizes = {
            name: [1, max(round(typical_share * size), 2), size] for name, size in maxima.items()
        }
        self.dynamic_axes |= {name: DynamicAxis(1, name) for name in ("reference", "prompt")}
        self.dynamic_axes["spoken"] = DynamicAxis(1, "frames")
        if self.offline:
            self.dynamic_axes |= dict.fromkeys(("mixture", "output"), DynamicAxis(1, "frames", hop))

    def caches(self, slots: int) -> Tensors:
        return {name: x for ring in self.cached for name, x in ring.caches(slots).items()}

    def _max_size(self, size: str) -> int:
        return self.sizes[size][2]

    def _prefill(
        self, ring: Ring, state: State, x: Tensor, causal_from: int
    ) -> tuple[Tensor, Tensors]:
        """Run a prefill. Return the last position's output, and the state for the decode steps."""
        memory = Prefill(ring, x, self.attention.query_parts, causal_from, state)
        output = self.model.get_submodule(ring.name)(x, memory, LAST)
        tables = {} if self.attention.fixed_rows else self._tables(ring, state)
        # Derived from an input, because a constant could not be a graph output.
        length = state["top_k"] - state["top_k"] + x.shape[1]
        return output, {"length": length, **memory.updates, **tables}

    def _step(self, ring: Ring, state: State, x: Tensor) -> tuple[Tensor, Tensors]:
        """Run a decode step on `x` [slots, 1, inputs]. Return its output and the updated caches."""
        tables = self._tables(ring, state) if self.attention.fixed_rows else state
        memory = DecodeStep(ring, state, tables)
        return self.model.get_submodule(ring.name)(x, memory), memory.updates

    def _tables(self, ring: Ring, state: State) -> Tensors:
        if self.attention.fixed_rows:
            return step_tables(ring, ring.layout.capacity)
        return step_tables(ring, state[f"{ring.name}.0.value"].shape[2])

    @staticmethod
    def _last_tokens(state: State) -> Tensor:
        return at_frame(state["tokens"], (state["frame"] - 1).clamp(min=0))

    def _draw_first(self, state: State, logits: Tensor) -> Tensors:
        frame = state["top_k"] - state["top_k"]  # a constant could not be a graph output
        tokens = torch.zeros_like(state["uniform"], dtype=torch.int64)
        return self._draw(state, logits, frame, tokens)

    def _levelled(self, state: State, decoded: Tensor) -> Tensor:
        """Match the decoded segment's level to the mixture and to the previous segment."""
        overlap = self.chunking.overlap_samples  # type: ignore[union-attr]
        return levelled_segment(decoded, state["mixture"], state["loudness"], overlap)
