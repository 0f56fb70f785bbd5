"""A model as cached steps. Each graph maps named tensors to named tensors.

A graph that returns a name it has read updates that state. All state starts at zero, apart from
what enrolment gives.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.chunking import MEL_HOP, Chunking, DynamicAxis, Offline
from streamtse.model.base import Model
from streamtse.model.cache.ring import Tensors, if_active
from streamtse.model.layers.sampling import sample
from streamtse.specs import DecodingSpec

State = Mapping[str, Tensor]


class Steps(nn.Module):
    """What every family's steps share: drawing tokens, and turning a chunk's latents into sound."""

    model: Any
    decoding: DecodingSpec | None = None  # for the families that encode each segment afresh

    def __init__(self, model: Model, chunking: Chunking | Offline) -> None:
        super().__init__()
        model.config.require_cacheable()
        self.model, self.chunking = model, chunking
        self.offline = isinstance(chunking, Offline)
        # Sizes that vary at run time, each as [least, usual, most], and the tensors they shape.
        self.sizes: dict[str, list[int]] = {}
        self.dynamic_axes: dict[str, DynamicAxis] = {}

    @property
    def delay_samples(self) -> int:
        """The samples that a stream holds back after each chunk."""
        return spec.delay if (spec := self.model.codec_spec) else MEL_HOP

    @property
    def first_codec(self) -> str:
        """The name of the graph that decodes a stream's first chunk."""
        return "codec_first" if self.model.codec.first_chunk_differs else "codec"

    def programs(self) -> dict[str, list[str]]:
        """The lists of graphs that the runtime runs."""
        raise NotImplementedError

    def caches(self, slots: int) -> Tensors:
        """The state that is updated in place, as shapes and types only."""
        raise NotImplementedError

    def inputs(self, slots: int) -> Tensors:
        """The host's inputs and all state, at their largest, as shapes and types only."""
        raise NotImplementedError

    def zeros(self, slots: int) -> Tensors:
        device = self.model.device
        return {name: torch.zeros_like(x, device=device) for name, x in self.inputs(slots).items()}

    @staticmethod
    def _shaped(slots: int, dtype: torch.dtype, **shapes: tuple[int, ...]) -> Tensors:
        return {k: torch.empty(slots, *x, dtype=dtype, device="meta") for k, x in shapes.items()}

    def _codec_state(self, slots: int, chunking: Chunking) -> Tensors:
        shapes = self.model.codec.state_shapes(chunking)
        return self._shaped(slots, torch.float32, **shapes, tail=(self.delay_samples,))

    def _draw(self, state: State, logits: Tensor, frame: Tensor, tokens: Tensor) -> Tensors:
        """Fill in `tokens` at `frame`, and move on to the next."""
        uniform = at_frame(state["uniform"], frame)
        drawn = sample(logits, uniform, state["top_k"], self.model.config.top_k)
        here = torch.arange(tokens.shape[1], device=frame.device)[:, None] == frame[:, None, None]
        return {"tokens": torch.where(here, drawn, tokens), "frame": frame + 1}

    def codec(self, state: State, first: bool = False) -> Tensors:
        """The graph that turns a chunk's latents into its output."""
        codec = self.model.codec
        samples, updates = codec.step(state["latents"], state[codec.conditioning], state, first)
        return self._finish_chunk(state, samples, updates)

    def codec_first(self, state: State) -> Tensors:
        """`codec` for a stream's first chunk, where the codec needs a graph of its own."""
        return self.codec(state, first=True)

    def _finish_chunk(self, state: State, samples: Tensor, updates: Tensors) -> Tensors:
        """Overlap-add a chunk's samples to the tail of the last, and apply the state's updates."""
        results = {"output": samples}
        if delay := self.delay_samples:
            length = samples.shape[1] - delay
            settled, tail = samples.split([length, delay], 1)
            results["output"] = settled + F.pad(state["tail"], (0, length - delay))
            updates = {"tail": tail} | updates
        for name, new in updates.items():
            results |= if_active(state, name, new)
        return results


def at_frame(x: Tensor, frame: Tensor) -> Tensor:
    return x.gather(1, frame[:, None, None].expand(-1, 1, x.shape[2]))
