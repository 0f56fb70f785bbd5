"""GenTSE as cached steps: `encoder`, each stage's prefill and steps, and `codec_segment`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from streamtse.chunking import GENTSE_HOP, GRID_SAMPLES, SAMPLE_RATE, DynamicAxis, Offline
from streamtse.model.cache.ring import CachedAttention, Ring, Tensors
from streamtse.model.gentse.network import STAGES, GenTSE
from streamtse.model.segment_steps import EXTRA_POSITIONS, SegmentSteps
from streamtse.model.steps import State
from streamtse.specs import DecodingSpec


class GenSteps(SegmentSteps):
    """GenTSE's graphs, for an offline bundle.

    Bundles store the name "heard" for the number of frames that the encoder is given, and "spoken"
    for the buffer of generated tokens from the last stage to finish.
    """

    model: GenTSE
    decoding = DecodingSpec(
        stacks=STAGES, then=(), encoder_axis="heard", encoder_hop=GENTSE_HOP, centred=False
    )

    def __init__(
        self, model: GenTSE, chunking: Offline, attention: type[CachedAttention] = CachedAttention
    ) -> None:
        super().__init__(model, chunking, attention)
        frames = chunking.segment_samples // GENTSE_HOP
        reference = round(model.config.reference_seconds * SAMPLE_RATE) + 2 * GRID_SAMPLES
        reference //= GENTSE_HOP
        encoder_frames = max(frames, reference)  # one graph encodes both
        positions = reference + encoder_frames + 2 * frames + EXTRA_POSITIONS
        self.semantic_ring, self.acoustic_ring = rings = [self._ring(x, positions) for x in STAGES]
        maxima = {
            "reference": reference,
            "heard": encoder_frames,
            "prompt": frames,
            "frames": frames,
        }
        self._declare(maxima, rings, GENTSE_HOP)
        self.dynamic_axes |= {
            "window": DynamicAxis(1, "heard", GENTSE_HOP),
            "context": DynamicAxis(1, "heard"),
        }

    def programs(self) -> dict[str, list[str]]:
        programs = {"enroll": ["encoder"], "prompt": ["encoder", "semantic_prefill"]}
        single_graphs = "semantic_step", "acoustic_prefill", "acoustic_step", "codec_segment"
        return programs | {name: [name] for name in single_graphs}

    def inputs(self, slots: int) -> Tensors:
        frames = self._max_size("frames")
        floats = self._shaped(
            slots,
            torch.float32,
            window=(self._max_size("heard") * GENTSE_HOP,),
            reference=(self._max_size("reference"), sum(self.model.encoder.widths)),
            uniform=(frames, 1),
            mixture=(frames * GENTSE_HOP,),
            loudness=(1,),
        )
        integers = self._shaped(
            slots, torch.int64, prompt=(frames, 1), spoken=(frames, 1), top_k=()
        )
        return self.caches(slots) | floats | integers

    def encoder(self, state: State) -> Tensors:
        """Encode the audio in `window` to `context` [slots, frames, both widths]."""
        return {"context": self.model.encode(state["window"])}

    def semantic_prefill(self, state: State) -> Tensors:
        """Fill the semantic stage's KV cache, and sample its first token."""
        return self._first_frame(self.semantic_ring, state, None)

    def semantic_step(self, state: State) -> Tensors:
        """Sample the next semantic token."""
        return self._next_frame(self.semantic_ring, state)

    def acoustic_prefill(self, state: State) -> Tensors:
        """Fill the acoustic stage's KV cache, given the semantic tokens, and sample one token."""
        return self._first_frame(self.acoustic_ring, state, state["spoken"][..., 0])

    def acoustic_step(self, state: State) -> Tensors:
        """Sample the next acoustic token."""
        return self._next_frame(self.acoustic_ring, state)

    def codec_segment(self, state: State) -> Tensors:
        """Decode the acoustic tokens to `output` [slots, samples], at the mixture's level."""
        decoded = self.model.decode(state["spoken"][..., 0], state["mixture"], self.chunking)
        return {"output": self._levelled(state, decoded.float())}

    def _first_frame(self, ring: Ring, state: State, semantic: Tensor | None) -> Tensors:
        conditioning = state["reference"], state["context"]
        x = self.model.sequence(ring.name, *conditioning, state["prompt"][..., 0], semantic)
        output, updates = self._prefill(ring, state, x, 0)
        logits = output[:, :, None]
        return {f"{ring.name}_logits": logits, **self._draw_first(state, logits), **updates}

    def _next_frame(self, ring: Ring, state: State) -> Tensors:
        x = F.embedding(self._last_tokens(state)[..., 0], self.model.inputs_of(ring.name).entries)
        output, updates = self._step(ring, state, x)
        logits = output[:, :, None]
        drawn = self._draw(state, logits, state["frame"], state["tokens"])
        return {f"{ring.name}_logits": logits, **drawn, **updates}
