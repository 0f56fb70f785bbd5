"""A model as cached steps. Each graph maps named tensors to named tensors.

A graph that returns a name it has read updates that state. All state starts at zero, apart from
what enrolment gives.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.chunking import Chunking, DynamicAxis, Offline
from streamtse.model.cache.ring import Tensors, if_active
from streamtse.model.codecs.funcodec import DELAY_SAMPLES, SeanetCodec
from streamtse.model.layers.sampling import sample
from streamtse.model.startse.parts import Model

State = Mapping[str, Tensor]


class Steps(nn.Module):
    """What every family's steps share: drawing tokens, and turning a chunk's latents into sound."""

    model: Any

    def __init__(self, model: Model, chunking: Chunking | Offline) -> None:
        super().__init__()
        model.config.require_cacheable()
        self.model, self.chunking = model, chunking
        self.offline = isinstance(chunking, Offline)
        self.generative = isinstance(getattr(model, "codec", None), SeanetCodec)
        self.rereads_latents = self.generative and model.config.history == "one"
        self.first_codec = "codec_first" if self.rereads_latents else "codec"
        # Sizes that vary at run time, each as [least, usual, most], and the tensors they shape.
        self.sizes: dict[str, list[int]] = {}
        self.dynamic_axes: dict[str, DynamicAxis] = {}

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
        latents = (chunking.codec_frames, self.model.config.dimension)
        return self._shaped(
            slots, torch.float32, last_latents=latents, loudness=(1,), tail=(DELAY_SAMPLES,)
        )

    def _draw(self, state: State, logits: Tensor, frame: Tensor, tokens: Tensor) -> Tensors:
        """Fill in `tokens` at `frame`, and move on to the next."""
        uniform = at_frame(state["uniform"], frame)
        drawn = sample(logits, uniform, state["top_k"], self.model.config.top_k)
        here = torch.arange(tokens.shape[1], device=frame.device)[:, None] == frame[:, None, None]
        return {"tokens": torch.where(here, drawn, tokens), "frame": frame + 1}

    def codec(self, state: State, first: bool = False) -> Tensors:
        latents, updates = state["latents"], {}
        if self.rereads_latents:
            updates = if_active(state, "last_latents", latents)
            latents = latents if first else torch.cat([state["last_latents"], latents], 1)
        if self.generative:
            piece, loudness = self.model.codec(latents, state["mixture"], state["loudness"])
            updates |= if_active(state, "loudness", loudness)
        else:
            piece = self.model.codec(latents, state["spectrum"], latents.shape[1])
        return self._joined(state, piece) | updates

    @staticmethod
    def _joined(state: State, piece: Tensor) -> Tensors:
        """Overlap-add a chunk's samples to the tail of the last, and hold back its own tail."""
        samples = piece.shape[1] - DELAY_SAMPLES
        settled, tail = piece.split([samples, DELAY_SAMPLES], 1)
        output = settled + F.pad(state["tail"], (0, samples - DELAY_SAMPLES))
        return {"output": output, **if_active(state, "tail", tail)}

    def codec_first(self, state: State) -> Tensors:
        """A shape of its own, because padding in place of history would change the GroupNorms."""
        return self.codec(state, first=True)


def at_frame(x: Tensor, frame: Tensor) -> Tensor:
    return x.gather(1, frame[:, None, None].expand(-1, 1, x.shape[2]))
