"""The losses of a StarTSE with the envelope codec, which filters the mixture."""

from collections.abc import Mapping
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from streamtse.chunking import MEL_HOP, Chunking
from streamtse.model.batch import Batch, Terms
from streamtse.model.layers.features import LEVEL_FLOOR_DB, after_silence, full_precision, power
from streamtse.model.layers.kmeans import fit_codebooks
from streamtse.model.startse.network import StarTSE
from streamtse.train.corpus import Corpus
from streamtse.train.objective import Objective
from streamtse.train.speaker_classes import SpeakerClasses
from streamtse.train.waveform_losses import WAVEFORM_WEIGHTS, waveform_terms


class FilterObjective(Objective):
    """Recovers the target's waveform, while a speaker classifier teaches the voice vector."""

    WEIGHTS: ClassVar = WAVEFORM_WEIGHTS | {"filter": 10.0, "tokens": 0.5, "speaker": 1.0}
    criterion, capturable = "distortion", True

    def __init__(self, model: StarTSE, weights: Mapping[str, float], speakers: int) -> None:
        super().__init__(model, weights)
        if model.voice_vector:
            self.classes = SpeakerClasses(speakers, model.config.dimension)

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
            self.classes.fit(corpus, self._embed, self.model.config.reference_frames)

    def _embed(self, reference: Tensor, frames: Tensor) -> Tensor:
        return self.model.enroll(self.model.log_mel(reference), frames).speaker["voice"]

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
        with torch.no_grad(), uncached(mel):
            tokens = model.logits(context, tokens, enrolment, chunking).argmax(3)
        logits = model.logits(context, tokens, enrolment, chunking)
        latents = model.latents(context, logits.argmax(3), enrolment, chunking)
        with full_precision(batch.mixture):
            filter_logits = model.codec.filter_logits(latents, spectrum)
        estimate = model.codec.synthesise(latents, spectrum, filter_logits, chunking.mel_frames)
        with full_precision(batch.mixture):
            settled = estimate[:, MEL_HOP:-MEL_HOP], batch.target[:, :-MEL_HOP]
            terms = waveform_terms(*settled, batch.mixture) | {
                "filter": _ratio_mask_loss(filter_logits, spectrum, target_spectrum),
                "tokens": F.cross_entropy(logits.flatten(0, 2), true_tokens.flatten()),
            }
            if enrolment.speaker and self.training:  # held-out speakers have no class
                terms["speaker"] = self.classes(enrolment.speaker["voice"], batch.identity)
        return terms


def uncached(x: Tensor) -> torch.autocast:
    """Autocast would reuse weights that it cast with no gradients, and they would get none."""
    kind = x.device.type
    return torch.autocast(kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False)


def _ratio_mask_loss(logits: Tensor, mixture: Tensor, target: Tensor) -> Tensor:
    wanted, unwanted = power(target).sqrt(), power(mixture - target).sqrt()
    magnitude = wanted + unwanted + 1e-9
    weight = magnitude / magnitude.mean((1, 2), keepdim=True)
    return F.binary_cross_entropy_with_logits(logits, wanted / magnitude, weight)
