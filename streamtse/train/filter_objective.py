"""The starter's losses: how well its filter recovers the target's waveform."""

from collections.abc import Mapping
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.chunking import MEL_HOP, Chunking
from streamtse.model.codecs import DELAY_SAMPLES
from streamtse.model.features import LEVEL_FLOOR_DB, after_silence, power
from streamtse.model.startse import StarTSE
from streamtse.train.corpus import Corpus
from streamtse.train.kmeans import fit_codebooks
from streamtse.train.mixing import SPEEDS, Batch
from streamtse.train.objective import Objective, Terms, full_precision

# Errors this far below the target, or below the mixture where there is none, are good enough.
ENOUGH, ENOUGH_WHEN_ABSENT = 1e-3, 1e-2
ABSENT_WEIGHT = 0.5
SPEAKER_SHARPNESS, SPEAKER_SPREAD = 16.0, 0.02


def _energy(x: Tensor) -> Tensor:
    return x.square().sum(1) + 1e-9


class FilterObjective(Objective):
    """The model with a speaker classifier that only training uses."""

    WEIGHTS: ClassVar = {"error_db": 1.0, "filter": 10.0, "tokens": 0.5, "speaker": 1.0}
    criterion = "error_db"

    def __init__(self, model: StarTSE, weights: Mapping[str, float], speakers: int) -> None:
        super().__init__(model, weights)
        if model.voice_vector:
            # A class is a speaker's vector plus a speed's, so each example teaches many classes.
            width = model.config.dimension
            self.speakers = nn.Parameter(SPEAKER_SPREAD * torch.randn(speakers, 1, width))
            self.speeds = nn.Parameter(0.005 * torch.randn(len(SPEEDS), width))

    def _analyse(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The mixture's spectrum and features, and the target's spectrum and envelope."""
        features = self.model.features
        spectrum = features.spectrum(after_silence(batch.mixture))
        target = features.spectrum(after_silence(batch.target))
        mel, level = features(spectrum)
        target_mel = features.relative(features.mel_db(target), level + LEVEL_FLOOR_DB)
        return spectrum, mel, target, self.model.codec.envelope(target_mel)

    @torch.no_grad()
    def begin(self, corpus: Corpus, batches: list[Batch], from_scratch: bool) -> None:
        if from_scratch:
            envelopes = [self._analyse(batch)[3].flatten(0, 1) for batch in batches]
            fit_codebooks(self.model.codebooks.entries, torch.cat(envelopes))
        elif self.model.voice_vector:
            self._fit_speakers(corpus)

    def _fit_speakers(self, corpus: Corpus) -> None:
        """Start each class at its speaker's voice, so that a trained model is not torn up."""
        frames, voices = self.model.config.reference_frames, []
        for speakers in torch.arange(len(corpus.lengths), device=corpus.device).split(32):
            reference = corpus.cut(speakers, torch.zeros_like(speakers), frames * MEL_HOP)
            features = self.model.log_mel(reference)
            voices.append(self.model.enroll(features, torch.full_like(speakers, frames)).voice)
        self.speakers[: len(corpus.lengths), 0] = SPEAKER_SPREAD * torch.cat(voices)

    def terms(self, batch: Batch, chunking: Chunking) -> Terms:
        model = self.model
        with full_precision(batch.mixture):
            spectrum, mel, target_spectrum, envelope = self._analyse(batch)
            reference = model.log_mel(batch.reference)
            true_tokens = model.codebooks.quantise(envelope)
            tokens = model.codebooks.quantise(model.codec.envelope(mel))
        enrolment = model.enroll(reference, batch.reference_frames)
        context = model.context(mel, enrolment, chunking)
        # True tokens as input would give the target away, and a stream has only its own.
        # So SELM reads its own guesses, first made from the mixture's tokens.
        with torch.no_grad(), _uncached(mel):
            tokens = model.logits(context, tokens, enrolment, chunking).argmax(3)
        logits = model.logits(context, tokens, enrolment, chunking)
        latents = model.latents(context, logits.argmax(3), enrolment, chunking)
        with full_precision(batch.mixture):
            filter_logits = model.codec.filter_logits(latents, spectrum)
            estimate = model.codec.synthesise(latents, spectrum, filter_logits, chunking.mel_frames)
            terms = {
                "error_db": _error_db(estimate, batch),
                "filter": _ratio_mask_loss(filter_logits, spectrum, target_spectrum),
                "tokens": F.cross_entropy(logits.flatten(0, 2), true_tokens.flatten()),
            }
            if enrolment.voice is not None and self.training:  # held-out speakers have no class
                identities = (self.speakers + self.speeds).flatten(0, 1)
                similarity = F.normalize(enrolment.voice.float()) @ F.normalize(identities).T
                terms["speaker"] = F.cross_entropy(SPEAKER_SHARPNESS * similarity, batch.identity)
        return terms


def _uncached(x: Tensor) -> torch.autocast:
    """Autocast would reuse weights that it narrowed with no gradients, and they would get none."""
    kind = x.device.type
    return torch.autocast(kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False)


def _error_db(estimate: Tensor, batch: Batch) -> Tensor:
    settled = slice(DELAY_SAMPLES, -DELAY_SAMPLES)
    target, mixture = (after_silence(x)[:, settled] for x in (batch.target, batch.mixture))
    error = _energy(estimate[:, settled] - target)
    return torch.where(
        target.any(1),
        10 * (error / _energy(target) + ENOUGH).log10(),
        10 * (error / _energy(mixture) + ENOUGH_WHEN_ABSENT).log10() * ABSENT_WEIGHT,
    ).mean()


def _ratio_mask_loss(logits: Tensor, mixture: Tensor, target: Tensor) -> Tensor:
    wanted, unwanted = power(target).sqrt(), power(mixture - target).sqrt()
    magnitude = wanted + unwanted + 1e-9
    weight = magnitude / magnitude.mean((1, 2), keepdim=True)
    return F.binary_cross_entropy_with_logits(logits, wanted / magnitude, weight)
