"""A StarTSE on Mimi as cached steps of fixed shape.

A chunk first goes through the filter's own graphs, whose names and state begin with `filter_`. It
then goes through `mimi_encoder`, `encoder`, `selm_prefill`, `selm_step` for each further frame,
`arlm` and `codec`.
"""

from collections.abc import Iterator, Mapping
from functools import partialmethod

import torch
from torch import Tensor

from streamtse.chunking import MEL_HOP, Chunking
from streamtse.model.cache.ring import CachedAttention, Ring, RingPass, Tensors, if_active
from streamtse.model.codecs.mimi.past import Past
from streamtse.model.startse.config import TOKENS_PER_FRAME
from streamtse.model.startse.steps import StarSteps, next_position, with_alarm
from streamtse.model.startse_mimi.network import FILTER, StarTSEMimi
from streamtse.model.steps import State, Steps, at_frame

# What the runtime writes, for the filter and the rest alike.
SHARED = ("reference", "reference_frames", "samples", "uniform", "top_k", "active")
FILTERED = ("mimi_latents", "hops", "scales")


def _outer_name(name: str) -> str:
    return name if name in SHARED else FILTER + name


def _outer(tensors: Tensors) -> Tensors:
    return {_outer_name(name): x for name, x in tensors.items()}


class _FilterState(Mapping[str, Tensor]):
    """The state under the filter's own names. It reads lazily, as each read is a graph's input."""

    def __init__(self, state: State) -> None:
        self._state = state

    def __getitem__(self, name: str) -> Tensor:
        return self._state[_outer_name(name)]

    def __iter__(self) -> Iterator[str]:
        return (x.removeprefix(FILTER) for x in self._state if x in SHARED or x.startswith(FILTER))

    def __len__(self) -> int:
        return len(list(iter(self)))


class MimiSteps(Steps):
    """Each method that takes a `state` is exported as the graph of its name."""

    model: StarTSEMimi
    chunking: Chunking

    def __init__(
        self,
        model: StarTSEMimi,
        chunking: Chunking,
        attention: type[CachedAttention] = CachedAttention,
    ) -> None:
        super().__init__(model, chunking)
        self.frames = model.codec.frames(chunking)
        self.filter = StarSteps(model.filter, chunking, attention)
        self.rings = {
            name: Ring(name, getattr(model, name), layout, attention)
            for name, layout in model.layouts(chunking).items()
        }
        self.registered = torch.nn.ModuleDict(self.rings)
        self.in_place |= set(model.codec.mimi.encoder.caches(1, self.frames))

    def programs(self) -> dict[str, list[str]]:
        """The graphs to run, in order, for a voice, for a first chunk and for each later one."""
        selm = ["selm_prefill", *["selm_step"] * (self.frames - 1)] if self.model.selm else []
        filtering = [FILTER + graph for graph in self.filter.programs()["next"]]
        chunk = [*filtering, "mimi_encoder", "encoder", *selm, "arlm", "codec"]
        return {"enroll": ["enroll"], "first": chunk, "next": chunk}

    def caches(self, slots: int) -> Tensors:
        codec = self.model.codec
        return (
            _outer(self.filter.caches(slots))
            | codec.mimi.encoder.caches(slots, self.frames)
            | {name: x for ring in self.rings.values() for name, x in ring.caches(slots).items()}
            | codec.caches(slots, self.chunking)
        )

    def inputs(self, slots: int) -> Tensors:
        floats = self.model.codec.encoder_shapes()
        floats |= {"last_hop": (MEL_HOP,), "filtered_hop": (MEL_HOP,), "gain": (1,)}
        return (
            _outer(self.filter.inputs(slots))
            | self.caches(slots)
            | self._shaped(slots, torch.float32, **floats)
            | self._shaped(slots, torch.int64, position=(), last_tokens=(1, TOKENS_PER_FRAME))
            | self._codec_state(slots, self.chunking)
        )

    def _filter(self, graph: str, state: State) -> Tensors:
        return _outer(getattr(self.filter, graph)(_FilterState(state)))

    enroll = partialmethod(_filter, "enroll")
    filter_encoder = partialmethod(_filter, "encoder")
    filter_selm_prefill = partialmethod(_filter, "selm_prefill")
    filter_selm_step = partialmethod(_filter, "selm_step")
    filter_arlm = partialmethod(_filter, "arlm")
    filter_codec = partialmethod(_filter, "codec")

    def mimi_encoder(self, state: State) -> Tensors:
        """Read the filtered chunk, as the fields of a `Filtered`."""
        past, inner = Past(state), _FilterState(state)
        heard = inner["spectrum"], inner["latents"], inner["output"]
        filtered = self.model.analyse(state["samples"], *heard, past)
        return dict(zip(FILTERED, filtered, strict=True)) | self._for_active(state, past.updates)

    def encoder(self, state: State) -> Tensors:
        """Encode the chunk as `context`."""
        memory = RingPass(self.rings["encoder"], state, self.frames)
        context = self.model.encode(state["mimi_latents"], state["hops"], memory)
        return {"context": context, **memory.updates}

    def selm_prefill(self, state: State) -> Tensors:
        """Draw the first frame's tokens, which follow the previous chunk's last."""
        frame = state["position"] - state["position"]  # a constant could not be a graph output
        tokens = torch.zeros_like(state["uniform"][:, : self.frames], dtype=torch.int64)
        return self._next_frame(state, state["last_tokens"], frame, tokens)

    def selm_step(self, state: State) -> Tensors:
        """Read the last frame's tokens, and draw the next frame's."""
        frame, tokens = state["frame"], state["tokens"]
        return self._next_frame(state, at_frame(tokens, frame - 1), frame, tokens)

    def _next_frame(self, state: State, previous: Tensor, frame: Tensor, tokens: Tensor) -> Tensors:
        context, latents = (at_frame(state[name], frame) for name in ("context", "mimi_latents"))
        memory = RingPass(self.rings["selm"], state, 1, frame)
        logits = self.model.next_logits(context, latents, previous, memory)
        return {"logits": logits, **self._draw(state, logits, frame, tokens), **memory.updates}

    def arlm(self, state: State) -> Tensors:
        """Turn the encoded chunk and its tokens into latents, and move on to the next chunk."""
        memory = RingPass(self.rings["arlm"], state, self.frames)
        tokens = state["tokens"] if self.model.selm else None
        latents = self.model.refine(state["context"], state["mimi_latents"], tokens, memory)
        results = {"latents": latents, **next_position(state, self.chunking), **memory.updates}
        if tokens is None:
            return results
        last = if_active(state, "last_tokens", tokens[:, -1:])
        return results | last | {"latents": with_alarm(latents, state["logits"])}

    def codec(self, state: State, first: bool = False) -> Tensors:
        """Decode a chunk's `latents` to `output` [slots, samples]."""
        past = Past(state)
        samples = self.model.speak(state["latents"], state["scales"], past)
        mixture = past.prepend("last_hop", state["samples"], MEL_HOP)
        output = self.model.codec.limited(samples, mixture, samples.shape[1])
        return {"output": output, **self._for_active(state, past.updates)}
