"""The base class for running a model as cached steps, each of which is exported as one graph.

A graph is a method from named tensors to named tensors. If it returns a name that it has read, it
updates that state. All state starts at zero, apart from what enrolment fills in. Every tensor's
first axis is `slots`, with one slot for each stream in a batch.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.chunking import Chunking, DynamicAxis, Offline
from streamtse.model.base import Model
from streamtse.model.cache.ring import Tensors, if_active
from streamtse.model.layers.sampling import sample
from streamtse.specs import DecodingSpec

State = Mapping[str, Tensor]


class Steps(nn.Module):
    """Holds what every family's steps share: sampling tokens, and decoding latents to audio."""

    model: Any
    decoding: DecodingSpec | None = None  # for the families that encode each segment afresh

    def __init__(self, model: Model, chunking: Chunking | Offline) -> None:
        super().__init__()
        model.config.require_cacheable()
        self.model, self.chunking = model, chunking
        self.offline = isinstance(chunking, Offline)
        # Each dynamic size as [minimum, typical, maximum], and each tensor's dynamic axis.
        self.sizes: dict[str, list[int]] = {}
        self.dynamic_axes: dict[str, DynamicAxis] = {}

    @property
    def delay_samples(self) -> int:
        """The number of samples that a stream holds back after each chunk."""
        return self.model.codec_spec.delay

    @property
    def first_codec(self) -> str:
        """The name of the graph that decodes a stream's first chunk."""
        return "codec_first" if self.model.codec.first_chunk_differs else "codec"

    def programs(self) -> dict[str, list[str]]:
        """Return the runtime's programs by name. Each is a list of graphs to run in order."""
        raise NotImplementedError

    def caches(self, slots: int) -> Tensors:
        """Return the KV caches, which are updated in place, as meta tensors (shapes and types)."""
        raise NotImplementedError

    def inputs(self, slots: int) -> Tensors:
        """Return all inputs and state at their largest, as meta tensors (shapes and types)."""
        raise NotImplementedError

    def zeros(self, slots: int) -> Tensors:
        """Return all inputs and state as zeros on the model's device."""
        device = self.model.device
        return {name: torch.zeros_like(x, device=device) for name, x in self.inputs(slots).items()}

    @staticmethod
    def _shaped(slots: int, dtype: torch.dtype, **shapes: tuple[int, ...]) -> Tensors:
        return {k: torch.empty(slots, *x, dtype=dtype, device="meta") for k, x in shapes.items()}

    def _codec_state(self, slots: int, chunking: Chunking) -> Tensors:
        shapes = self.model.codec.state_shapes(chunking)
        return self._shaped(slots, torch.float32, **shapes, tail=(self.delay_samples,))

    def _draw(self, state: State, logits: Tensor, frame: Tensor, tokens: Tensor) -> Tensors:
        """Sample from `logits` into `tokens` [slots, frames, books] at `frame`, and advance it."""
        uniform = at_frame(state["uniform"], frame)
        drawn = sample(logits, uniform, state["top_k"], self.model.config.top_k)
        here = torch.arange(tokens.shape[1], device=frame.device)[:, None] == frame[:, None, None]
        return {"tokens": torch.where(here, drawn, tokens), "frame": frame + 1}

    def codec(self, state: State, first: bool = False) -> Tensors:
        """Decode a chunk's `latents` [slots, frames, dimension] to `output` [slots, samples]."""
        codec = self.model.codec
        samples, updates = codec.step(state["latents"], state[codec.conditioning], state, first)
        return self._finish_chunk(state, samples, updates)

    def codec_first(self, state: State) -> Tensors:
        """Run `codec` for a stream's first chunk, for codecs that need a separate graph there."""
        return self.codec(state, first=True)

    def _finish_chunk(self, state: State, samples: Tensor, updates: Tensors) -> Tensors:
        """Overlap-add a chunk's samples to the previous chunk's tail, and update the state."""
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
    """Select each slot's `frame` [slots] from `x` [slots, frames, n], giving [slots, 1, n]."""
    return x.gather(1, frame[:, None, None].expand(-1, 1, x.shape[2]))
