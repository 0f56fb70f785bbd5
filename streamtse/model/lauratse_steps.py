"""LauraTSE as cached steps, over passages of any length up to a bound.

A passage goes through `encoder`, `selm_prefill`, `selm_step` for each further frame, `arlm` and a
codec. Offline it is a segment of a file. Live it is the window that ends with the newest chunk.
"""

import torch

from streamtse.chunking import CODEC_HOP, MEL_HOP, Chunking, Offline, Stretch
from streamtse.model.codecs import DELAY_SAMPLES
from streamtse.model.config import TOKENS_PER_FRAME
from streamtse.model.lauratse import LauraTSE
from streamtse.model.layout import HIDDEN, Layout
from streamtse.model.level import levelled_segment
from streamtse.model.passage import NextPlace, Passage, step_tables
from streamtse.model.ring import CachedAttention, Ring, Tensors
from streamtse.model.stack import LAST
from streamtse.model.steps import State, Steps, at_frame

EXTRA_PLACES = 4  # start, separator, task, and the spare distance of `Ring.span`
USUAL_SECONDS = 5


class LauraSteps(Steps):
    model: LauraTSE

    def __init__(
        self, model: LauraTSE, chunking: Chunking | Offline,
        attention: type[CachedAttention] = CachedAttention,
    ) -> None:  # fmt: skip
        super().__init__(model, chunking)
        mixture = 1 + chunking.context_samples // MEL_HOP
        frames = chunking.context_samples // CODEC_HOP
        reference = 1 + model.config.reference_frames
        mixture = max(mixture, reference)  # one graph encodes both
        if isinstance(chunking, Offline):
            reference = mixture
        self.new_frames = frames if isinstance(chunking, Offline) else chunking.codec_frames
        self.parts = attention.query_parts
        self.places = reference + mixture + EXTRA_PLACES + frames
        self.encoder_ring, self.selm_ring, self.arlm_ring = self.rings = [
            Ring(name, getattr(model, name), Layout(places + 1, causal=False), attention)
            for name, places in (("encoder", mixture), ("selm", self.places), ("arlm", self.places))
        ]
        most = {
            "reference": reference,
            "mel_frames": mixture,
            "prompt": frames,
            "frames": frames,
            "rows": self.selm_ring.layout.capacity,
        }
        usual = min(USUAL_SECONDS / chunking.context_seconds, 1)
        self.sizes = {name: [1, max(round(usual * size), 2), size] for name, size in most.items()}
        if isinstance(chunking, Chunking):
            self.sizes["frames"][0] = self.new_frames
        if attention.fixed_rows:
            del self.sizes["rows"]
        self.stretches = {
            "window": Stretch(1, "mel_frames", MEL_HOP, MEL_HOP),
            "context": Stretch(1, "mel_frames"),
            "reference": Stretch(1, "reference"),
            "prompt": Stretch(1, "prompt"),
            "spoken": Stretch(1, "frames"),
        }
        if "rows" in self.sizes:
            for name in self.caches(1):
                self.stretches[name] = Stretch(attention.row_axis(name.rpartition(".")[2]), "rows")
            self.stretches |= dict.fromkeys(step_tables(self.selm_ring, 2), Stretch(3, "rows"))
        if isinstance(chunking, Offline):
            self.stretches["latents"] = Stretch(1, "frames")
            for name in ("mixture", "decoded", "output"):
                self.stretches[name] = Stretch(1, "frames", CODEC_HOP)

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

    def caches(self, slots: int) -> Tensors:
        return self.selm_ring.caches(slots)

    def inputs(self, slots: int) -> Tensors:
        chunking, most = self.chunking, {name: bounds[2] for name, bounds in self.sizes.items()}
        live = isinstance(chunking, Chunking)
        tokens = (most["frames"], TOKENS_PER_FRAME)
        floats = self._shaped(
            slots, torch.float32,
            window=((most["mel_frames"] + 1) * MEL_HOP,),
            reference=(most["reference"], self.model.config.dimension),
            uniform=(self.new_frames, TOKENS_PER_FRAME),
            mixture=(self.new_frames * CODEC_HOP + DELAY_SAMPLES * live,),
            loudness=(1,),
        )  # fmt: skip
        integers = self._shaped(
            slots, torch.int64, prompt=tokens, spoken=tokens, top_k=(), may_end=(), active=()
        )
        codec = self._codec_state(slots, chunking) if isinstance(chunking, Chunking) else {}
        return self.caches(slots) | floats | integers | codec

    def encoder(self, state: State) -> Tensors:
        features = self.model.log_mel(state["window"])
        return {"context": self.model.encoder(features, Passage(self.encoder_ring, features))}

    def selm_prefill(self, state: State) -> Tensors:
        """`prompt` is a row that stands for the task, then the frames that are already spoken."""
        prefix = self.model.selm_prefix(state["reference"], state["context"])
        x = torch.cat([prefix, self.model.selm_inputs(state["prompt"])], 1)
        memory = Passage(self.selm_ring, x, self.parts, prefix.shape[1], state)
        # The end token is never the first, which would leave nothing to decode.
        logits = self.model.token_logits(self.model.selm(x, memory, LAST))
        frame = state["top_k"] - state["top_k"]
        tokens = torch.zeros_like(state["uniform"], dtype=torch.int64)
        drawn = self._draw(state, logits, frame, tokens)
        tables = self._step_tables(state) if "rows" in self.sizes else {}
        length = frame + x.shape[1]
        return {"logits": logits, "length": length, **drawn, **memory.updates, **tables}

    def _step_tables(self, state: State) -> Tensors:
        ring = self.selm_ring
        rows = state["selm.0.value"].shape[2] if "rows" in self.sizes else ring.layout.capacity
        return step_tables(ring, rows)

    def selm_step(self, state: State) -> Tensors:
        model, frame, tokens = self.model, state["frame"], state["tokens"]
        x = model.codebooks(at_frame(tokens, (frame - 1).clamp(min=0)))
        tables = state if "rows" in self.sizes else self._step_tables(state)
        output = model.selm(x, memory := NextPlace(self.selm_ring, state, tables))
        logits = model.token_logits(output, with_end=True)
        end = torch.arange(logits.shape[3], device=x.device) == model.config.codebook_size
        barred = torch.where(end & (state["may_end"][:, None, None, None] == 0), HIDDEN, 0.0)
        drawn = self._draw(state, logits + barred, frame, tokens)
        return {"logits": model.token_logits(output), **drawn, **memory.updates}

    def arlm(self, state: State) -> Tensors:
        joined = self.model.joined(state["reference"], state["context"])
        x = self.model.arlm_block(joined, state["spoken"], self.places)
        kept = state["spoken"].shape[1] if isinstance(self.chunking, Offline) else self.new_frames
        return {
            "latents": self.model.arlm(
                x, Passage(self.arlm_ring, x, self.parts), slice(-kept, None)
            )
        }

    def codec_segment(self, state: State) -> Tensors:
        assert isinstance(self.chunking, Offline)
        decoded = self.model.codec.decoder(state["latents"])  # type: ignore[operator]
        overlap = self.chunking.overlap_samples
        output = levelled_segment(decoded, state["mixture"], state["loudness"], overlap)
        return {"decoded": decoded, "output": output}
