"""The parts of a StarTSE on Mimi, and its whole-sequence forward.

    chunk ─ filter ─ Mimi's encoder ─ encoder ─ C(t) ─ SELM ─► u(t)
                                                     └ ARLM: C(t), u(t) ─► h(t) ─ Mimi's decoder

Both language models give corrections to the filtered speech's latents, which start at zero. So an
untrained model is the filter heard through Mimi, and minutes of training are enough to better it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.chunking import GRID_SAMPLES, MEL_HOP, Chunking, Offline
from streamtse.model.base import Expected, Model, RandomTokens
from streamtse.model.cache.layout import Layout
from streamtse.model.cache.sequence import WholeSequence
from streamtse.model.codecs.mimi.codec import MimiCodec
from streamtse.model.codecs.mimi.past import Past
from streamtse.model.layers.features import (
    MEL_BANDS,
    Features,
    after_silence,
    decibels,
    full_precision,
)
from streamtse.model.layers.stack import Memory, Stack
from streamtse.model.startse.network import StarTSE
from streamtse.model.startse_mimi.config import MimiConfig
from streamtse.model.startse_mimi.latent_space import LatentSpace

FILTER = "filter_"  # begins the names of the filter's graphs, state and stages
HOPS_PER_FRAME = GRID_SAMPLES // MEL_HOP
MEL_CENTRE_DB, MEL_UNIT_DB = -40.0, 20.0
PEAK_MEL_DB = 12.0  # about the loudest band of speech at Mimi's level
CORRECTION_GAIN = 0.25  # so that the first steps of training move the latents gently


class Filtered(NamedTuple):
    """What the filter and Mimi's encoder have made of a mixture."""

    latents: Tensor  # Mimi's, [slots, frames, width]
    hops: Tensor  # the two signals' log-mels and the filter's own latents, [slots, hops, any]
    scales: Tensor  # from `MimiCodec.scales`


class StarTSEMimi(Model):
    """The three stacks have one position for each 80 ms frame. Only the filter reads the voice."""

    config: MimiConfig

    def __init__(self, config: MimiConfig) -> None:
        super().__init__(config)
        self.filter = StarTSE(config.filter)
        self.codec = MimiCodec(config)
        self.features = Features(MEL_CENTRE_DB, MEL_UNIT_DB)
        self.space = LatentSpace(self.codec.mimi.codebooks.entries)
        width, dimension, hop = self.codec.mimi.encoder.width, config.dimension, config.hop_width
        self.hops = nn.Sequential(
            nn.Linear(2 * MEL_BANDS + config.filter.dimension, 2 * hop),
            nn.SiLU(),
            nn.Linear(2 * hop, hop),
        )
        self.encoder = Stack(config.encoder, width + HOPS_PER_FRAME * hop, dimension)
        inputs = dimension + width * config.use_selm
        self.selm = Stack(config.selm, inputs, width, relu=True) if config.use_selm else None
        self.arlm = Stack(config.arlm, inputs, 2 * width + HOPS_PER_FRAME)
        for stack in filter(None, (self.selm, self.arlm)):
            for parameter in stack.output.parameters():
                nn.init.zeros_(parameter)

    def layouts(self, chunking: Chunking) -> dict[str, Layout]:
        """For each stack, how many positions a chunk takes and which of them attend to which."""
        sizes = self.codec.frames(chunking), chunking.blocks
        whole_chunk = Layout(*sizes, causal=False)
        layouts = {"encoder": whole_chunk, "arlm": whole_chunk}
        return layouts | ({"selm": Layout(*sizes)} if self.selm else {})

    # What the whole-sequence forward and the cached steps have in common.

    def log_mel(self, spectrum: Tensor, scales: Tensor) -> Tensor:
        """Turn a spectrum [slots, hops, 2 * BINS] into features, at the level that Mimi hears."""
        level = decibels(scales[:, 1:].square()) + PEAK_MEL_DB
        return self.features.relative(self.features.mel_db(spectrum), level)

    def analyse(
        self, mixture: Tensor, spectrum: Tensor, latents: Tensor, filtered: Tensor, past: Past
    ) -> Filtered:
        """Read the filter's input, and its `latents` and output. That lags by one hop."""
        with full_precision(mixture):
            scales = self.codec.scales(mixture, past)
            kept = self.features.spectrum(past.prepend("filtered_hop", filtered, MEL_HOP))
            hops = torch.cat([*(self.log_mel(x, scales) for x in (spectrum, kept)), latents], 2)
        return Filtered(self.codec.analyse(filtered, scales, past), hops, scales)

    def encode(self, latents: Tensor, hops: Tensor, memory: Memory) -> Tensor:
        """Give C(t) [slots, frames, dimension], from those two fields of a `Filtered`."""
        hops = self.hops(hops).float().unflatten(1, (-1, HOPS_PER_FRAME)).flatten(2)
        return self.encoder(torch.cat([self.space.standardised(latents), hops], 2), memory)

    def next_logits(
        self, context: Tensor, latents: Tensor, previous: Tensor, memory: Memory
    ) -> Tensor:
        """Give SELM's logits [slots, frames, 2, size], from each frame's `previous` tokens."""
        assert self.selm
        correction = self.selm(self._with_tokens(context, previous), memory)
        return self.space.logits(latents + CORRECTION_GAIN * self.space.unit * correction)

    def refine(
        self, context: Tensor, latents: Tensor, tokens: Tensor | None, memory: Memory
    ) -> Tensor:
        """Give h(t) [slots, frames, width + 5]: Mimi's latents, then each hop's gain as a logit.

        The ARLM is narrower than the latents, so it could not cancel them by adding. It scales
        them too, and the gains let it silence a pause.
        """
        outputs = self.arlm(
            context if tokens is None else self._with_tokens(context, tokens), memory
        )
        added, scaled, gains = outputs.split([latents.shape[2]] * 2 + [HOPS_PER_FRAME], 2)
        correction = self.space.unit * (added + scaled * self.space.standardised(latents))
        return torch.cat([latents + CORRECTION_GAIN * correction, gains], 2)

    def speak(self, refined: Tensor, scales: Tensor, past: Past) -> Tensor:
        """Decode h(t) to [slots, samples], which lag the mixture by the codec's delay."""
        latents, gains = refined.split([refined.shape[2] - HOPS_PER_FRAME, HOPS_PER_FRAME], 2)
        gains = 2 * past.prepend("gain", gains.flatten(1), 1).sigmoid()
        return self.codec.synthesise(latents, scales * gains, past)

    def _with_tokens(self, context: Tensor, tokens: Tensor) -> Tensor:
        return torch.cat([context, self.space.standardised(self.codec.mimi.codebooks(tokens))], 2)

    # The whole-sequence forward, stage by stage.

    def kept(self, latents: Tensor, spectrum: Tensor, chunking: Chunking) -> Tensor:
        """The filter's output for its `latents`, which lags by one hop, as in a stream."""
        codec: Any = self.filter.codec
        with full_precision(spectrum):
            logits = codec.filter_logits(latents, spectrum)
        return codec.synthesise(latents, spectrum, logits, chunking.mel_frames)[:, :-MEL_HOP]

    def context(self, filtered: Filtered, chunking: Chunking) -> Tensor:
        """Encode a whole mixture, masked as a stream would see it."""
        memory = WholeSequence(self.layouts(chunking)["encoder"], filtered.latents)
        return self.encode(filtered.latents, filtered.hops, memory)

    def logits(
        self, context: Tensor, latents: Tensor, tokens: Tensor, chunking: Chunking
    ) -> Tensor:
        """Give SELM's logits, each from the `tokens` [slots, frames, 2] before its frame."""
        memory = WholeSequence(self.layouts(chunking)["selm"], context)
        return self.next_logits(context, latents, F.pad(tokens, (0, 0, 1, -1)), memory)

    def refined(
        self, context: Tensor, latents: Tensor, tokens: Tensor, chunking: Chunking
    ) -> Tensor:
        """Give h(t) for a whole mixture."""
        memory = WholeSequence(self.layouts(chunking)["arlm"], context)
        return self.refine(context, latents, tokens if self.selm else None, memory)

    def expected(
        self,
        mixture: Tensor,
        reference: Tensor,
        tokens: Mapping[str, Tensor],
        chunking: Chunking | Offline,
    ) -> Expected:
        assert isinstance(chunking, Chunking)
        voice = self.padded_reference(reference)
        inner = self.filter(mixture, *voice, tokens[f"{FILTER}tokens"], chunking)
        spectrum = self.features.spectrum(after_silence(mixture))
        kept = self.kept(inner.latents, spectrum, chunking)
        filtered = self.analyse(mixture, spectrum, inner.latents, kept, Past())
        context = self.context(filtered, chunking)
        inputs: Any = context, filtered.latents, tokens.get("tokens"), chunking
        stages = {f"{FILTER}logits": inner.logits, "context": context}
        stages |= {"logits": self.logits(*inputs)} if self.selm else {}
        prefixes = {f"{FILTER}selm": inner.enrolment.selm, f"{FILTER}arlm": inner.enrolment.arlm}
        return Expected(stages | {"latents": self.refined(*inputs)}, prefixes)

    def decode_stages(
        self, stages: Mapping[str, Tensor], mixture: Tensor, chunking: Chunking | Offline
    ) -> Tensor:
        samples = self.speak(stages["latents"], self.codec.scales(mixture, Past()), Past())
        delay = self.codec.spec.delay
        return F.pad(self.codec.aligned(samples, mixture, chunking), (delay, -delay))

    def calibration_forward(
        self, mixture: Tensor, reference: Tensor, chunking: Chunking, draw: RandomTokens
    ) -> None:
        tokens = {
            name: draw(spec.codebook_size, (len(mixture), mixture.shape[1] // spec.hop, 2))
            for name, spec in (
                ("tokens", self.codec_spec),
                (f"{FILTER}tokens", self.filter.codec_spec),
            )
        }
        self.decode_stages(
            self.expected(mixture, reference, tokens, chunking)[0], mixture, chunking
        )
