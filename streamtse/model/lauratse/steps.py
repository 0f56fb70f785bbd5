"""LauraTSE as cached steps, over segments of any length up to a bound.

A segment goes through `encoder`, `selm_prefill`, `selm_step` for each further frame, `arlm` and a
codec. Offline, it is a part of a file. Live, it is the window that ends with the newest chunk.
"""

import torch

from streamtse.chunking import MEL_HOP, Chunking, DynamicAxis, Offline
from streamtse.model.cache.layout import MASKED
from streamtse.model.cache.prefill import Prefill
from streamtse.model.cache.ring import CachedAttention, Tensors
from streamtse.model.lauratse.network import LauraTSE
from streamtse.model.segment_steps import EXTRA_POSITIONS, SegmentSteps
from streamtse.model.startse.config import TOKENS_PER_FRAME
from streamtse.model.steps import State
from streamtse.specs import DecodingSpec


class LauraSteps(SegmentSteps):
    """LauraTSE's graphs, for an offline bundle or a live one."""

    model: LauraTSE

    def __init__(
        self,
        model: LauraTSE,
        chunking: Chunking | Offline,
        attention: type[CachedAttention] = CachedAttention,
    ) -> None:
        super().__init__(model, chunking, attention)
        self.decoding = DecodingSpec(
            stacks=("selm",),
            then=("arlm",),
            encoder_axis="mel_frames",
            encoder_hop=MEL_HOP,
            centred=True,
            end_token=model.config.codebook_size,
        )
        self.hop = model.codec.spec.hop
        frames = chunking.context_samples // self.hop
        reference = 1 + model.config.reference_frames
        mixture = max(1 + chunking.context_samples // MEL_HOP, reference)  # one graph encodes both
        reference = mixture if self.offline else reference
        self.new_frames = frames if isinstance(chunking, Offline) else model.codec.frames(chunking)
        self.positions = reference + mixture + EXTRA_POSITIONS + frames
        self.encoder_ring = self._ring("encoder", mixture)
        self.selm_ring, self.arlm_ring = (self._ring(x, self.positions) for x in ("selm", "arlm"))
        maxima = {"reference": reference, "mel_frames": mixture, "prompt": frames, "frames": frames}
        self._declare(maxima, [self.selm_ring], self.hop)
        self.dynamic_axes["window"] = DynamicAxis(1, "mel_frames", MEL_HOP, MEL_HOP)
        self.dynamic_axes["context"] = DynamicAxis(1, "mel_frames")
        if self.offline:
            self.dynamic_axes["latents"] = DynamicAxis(1, "frames")
            self.dynamic_axes["decoded"] = self.dynamic_axes["output"]
        else:
            self.sizes["frames"][0] = self.new_frames

    def programs(self) -> dict[str, list[str]]:
        programs = {
            "enroll": ["encoder"],
            "prompt": ["encoder", "selm_prefill"],
            "step": ["selm_step"],
            "refine": ["arlm"],
        }
        if isinstance(self.chunking, Offline):
            return programs | {"segment": ["codec_segment"]}
        return programs | {"first": [self.first_codec], "next": ["codec"]}

    def inputs(self, slots: int) -> Tensors:
        chunking = self.chunking
        live = isinstance(chunking, Chunking)
        tokens = (self._max_size("frames"), TOKENS_PER_FRAME)
        floats = self._shaped(
            slots,
            torch.float32,
            window=((self._max_size("mel_frames") + 1) * MEL_HOP,),
            reference=(self._max_size("reference"), self.model.config.dimension),
            uniform=(self.new_frames, TOKENS_PER_FRAME),
            mixture=(self.new_frames * self.hop + (MEL_HOP if live else 0),),
            loudness=(1,),
        )
        integers = self._shaped(
            slots, torch.int64, prompt=tokens, spoken=tokens, top_k=(), may_end=(), active=()
        )
        codec = self._codec_state(slots, chunking) if isinstance(chunking, Chunking) else {}
        return self.caches(slots) | floats | integers | codec

    def encoder(self, state: State) -> Tensors:
        """Encode the audio in `window` to `context` [slots, mel frames, dimension]."""
        features = self.model.log_mel(state["window"])
        return {"context": self.model.encoder(features, Prefill(self.encoder_ring, features))}

    def selm_prefill(self, state: State) -> Tensors:
        """Fill the SELM's KV cache with the conditioning and prompt, and sample the first frame.

        `prompt` [slots, frames, 2] is a placeholder for the task marker, followed by the frames
        that have already been generated.
        """
        prefix = self.model.selm_prefix(state["reference"], state["context"])
        x = torch.cat([prefix, self.model.selm_inputs(state["prompt"])], 1)
        output, updates = self._prefill(self.selm_ring, state, x, prefix.shape[1])
        # The end token is excluded here, as it would leave nothing to decode.
        logits = self.model.token_logits(output)
        return {"logits": logits, **self._draw_first(state, logits), **updates}

    def selm_step(self, state: State) -> Tensors:
        """Sample the next frame of `tokens`. The end token is masked unless `may_end` is set."""
        model = self.model
        output, updates = self._step(
            self.selm_ring, state, model.codebooks(self._last_tokens(state))
        )
        logits = model.token_logits(output, with_end=True)
        end = torch.arange(logits.shape[3], device=logits.device) == model.config.codebook_size
        end_mask = torch.where(end & (state["may_end"][:, None, None, None] == 0), MASKED, 0.0)
        drawn = self._draw(state, logits + end_mask, state["frame"], state["tokens"])
        return {"logits": model.token_logits(output), **drawn, **updates}

    def arlm(self, state: State) -> Tensors:
        """Refine the generated tokens (the buffer "spoken") to [slots, frames, dimension]."""
        joined = self.model.joined(state["reference"], state["context"])
        x = self.model.arlm_block(joined, state["spoken"], self.positions)
        kept = state["spoken"].shape[1] if self.offline else self.new_frames
        memory = Prefill(self.arlm_ring, x, self.attention.query_parts)
        return {"latents": self.model.arlm(x, memory, slice(-kept, None))}

    def codec_segment(self, state: State) -> Tensors:
        """Decode `latents` to [slots, samples], before (`decoded`) and after level control."""
        decoded = self.model.codec.decode(state["latents"], state["mixture"], self.chunking)
        return {"decoded": decoded, "output": self._levelled(state, decoded)}
