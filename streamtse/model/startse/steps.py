"""StarTSE as cached steps of fixed shape.

A chunk goes through `encoder`, `selm_prefill`, `selm_step` for each further frame, `arlm` and
`codec`.
"""

import torch
from torch import Tensor

from streamtse.chunking import MEL_HOP, Chunking
from streamtse.model.cache.ring import CachedAttention, Ring, RingPass, Tensors, if_active
from streamtse.model.layers.stack import LAST
from streamtse.model.startse.config import TOKENS_PER_FRAME
from streamtse.model.startse.network import SELM_PADDING, StarTSE
from streamtse.model.steps import State, Steps, at_frame

LARGEST_LOGIT = 1e30


class StarSteps(Steps):
    """Each method that takes a `state` is exported as the graph of its name."""

    model: StarTSE
    chunking: Chunking

    def __init__(
        self, model: StarTSE, chunking: Chunking, attention: type[CachedAttention] = CachedAttention
    ) -> None:
        super().__init__(model, chunking)
        self.encoder_ring, self.selm_ring, self.arlm_ring = self.rings = [
            Ring(name, getattr(model, name), layout, attention)
            for name, layout in model.layouts(chunking).items()
        ]

    def programs(self) -> dict[str, list[str]]:
        """The graphs to run, in order, for a voice, for a first chunk and for each later one."""
        steps = ["selm_step"] * (self.model.codec.frames(self.chunking) - 1)
        latents = ["encoder", "selm_prefill", *steps, "arlm"]
        return {
            "enroll": ["enroll"],
            "first": [*latents, self.first_codec],
            "next": [*latents, "codec"],
        }

    def caches(self, slots: int) -> Tensors:
        caches = {name: x for ring in self.rings for name, x in ring.caches(slots).items()}
        return caches | self.model.codec.caches(slots, self.chunking)

    def inputs(self, slots: int) -> Tensors:
        floats = self._shaped(
            slots,
            torch.float32,
            reference=(self.model.config.reference_frames * MEL_HOP,),
            samples=(self.chunking.samples,),
            uniform=(self.model.codec.frames(self.chunking), TOKENS_PER_FRAME),
            last_hop=(MEL_HOP,),
            level=(1,),
        )
        integers = self._shaped(
            slots,
            torch.int64,
            reference_frames=(),
            top_k=(),
            active=(),
            position=(),
            last_tokens=(1, TOKENS_PER_FRAME),
        )
        state = self.caches(slots) | floats | integers | self._codec_state(slots, self.chunking)
        for ring in self.rings:
            state |= ring.convolution_state(slots)
        return state

    def enroll(self, state: State) -> Tensors:
        """Turn a reference into a stream's first state. For a KV cache, that is its prefix."""
        features = self.model.log_mel(state["reference"])
        selm, arlm, speaker = self.model.enroll(features, state["reference_frames"])
        start = self.selm_ring.pack(selm.layers) | self.arlm_ring.pack(arlm.layers)
        return start | {"prefix_length": selm.length} | speaker

    def encoder(self, state: State) -> Tensors:
        """Encode a chunk's samples as `context`, and keep what the codec needs of them."""
        mixture = torch.cat([state["last_hop"], state["samples"]], 1)
        spectrum = self.model.features.spectrum(mixture)
        features, levels = self.model.features(spectrum, state["level"])
        memory = RingPass(self.encoder_ring, state, self.chunking.mel_frames)
        conditioning = self.model.codec.conditioning
        return {
            "context": self.model.encode(features, state, memory),
            conditioning: {"mixture": mixture, "spectrum": spectrum}[conditioning],
            **if_active(state, "last_hop", mixture[:, -MEL_HOP:]),
            **if_active(state, "level", levels[:, -1:]),
            **memory.updates,
        }

    def selm_prefill(self, state: State) -> Tensors:
        """Read the encoded chunk into SELM's KV cache, and draw the first frame's tokens."""
        prompt = self.model.selm_prompt(state["last_tokens"], state["context"])
        frame = state["position"] - state["position"]  # a constant could not be a graph output
        tokens = torch.zeros_like(state["uniform"], dtype=torch.int64)
        return self._next_frame(state, prompt, 0, frame, tokens)

    def selm_step(self, state: State) -> Tensors:
        """Read the last frame's tokens, and draw the next frame's."""
        frame, tokens = state["frame"], state["tokens"]
        previous = self.model.codebooks(at_frame(tokens, frame - 1))
        return self._next_frame(
            state, previous, self.chunking.mel_frames + 1 + frame, frame, tokens
        )

    def _next_frame(
        self, state: State, x: Tensor, offset: Tensor | int, frame: Tensor, tokens: Tensor
    ) -> Tensors:
        memory = RingPass(self.selm_ring, state, x.shape[1], offset, SELM_PADDING)
        logits = self.model.token_logits(self.model.selm(x, memory, LAST))
        return {"logits": logits, **self._draw(state, logits, frame, tokens), **memory.updates}

    def arlm(self, state: State) -> Tensors:
        """Turn the encoded chunk and its tokens into latents, and move on to the next chunk."""
        block = self.model.arlm_chunk(state["context"], state["tokens"])
        memory = RingPass(self.arlm_ring, state, block.shape[1])
        latents = self.model.arlm(block, memory, self.model.codec.latent_positions(self.chunking))
        return {
            "latents": with_alarm(latents, state["logits"]),
            **if_active(state, "last_tokens", state["tokens"][:, -1:]),
            **next_position(state, self.chunking),
            **memory.updates,
        }


def next_position(state: State, chunking: Chunking) -> Tensors:
    """Count a chunk. Once the ring is full only the block matters, so the count stays small."""
    position, blocks = state["position"] + 1, chunking.blocks
    return if_active(state, "position", torch.where(position < 2 * blocks, position, blocks))


def with_alarm(latents: Tensor, logits: Tensor) -> Tensor:
    """Pass on any NaN in SELM's logits, which its tokens would hide from the runtime."""
    # TensorRT may fold a product with zero, but not a comparison.
    alarm = logits.mean((1, 2, 3))[:, None, None]
    return torch.where(alarm.abs() < LARGEST_LOGIT, latents, alarm)
