"""The starter's two phases: its speaker encoder alone, which is cheap, and then all of it."""

from collections.abc import Mapping
from typing import ClassVar

import torch
import torch.nn.functional as F

from streamtse.chunking import MEL_HOP, Chunking
from streamtse.model.bandsplit.network import BandSplit
from streamtse.model.batch import Batch, Terms
from streamtse.model.layers.features import full_precision
from streamtse.train.corpus import Corpus
from streamtse.train.mixing import SPEEDS
from streamtse.train.objective import Objective
from streamtse.train.speaker_classes import SpeakerClasses
from streamtse.train.waveform_losses import WAVEFORM_WEIGHTS, waveform_terms


class _WithSpeakerClasses(Objective):
    def __init__(self, model: BandSplit, weights: Mapping[str, float], speakers: int) -> None:
        super().__init__(model, weights)
        self.classes = SpeakerClasses(speakers, model.config.dimension)

    def begin(self, corpus: Corpus, batches: list[Batch], from_scratch: bool) -> None:
        if not from_scratch:
            self.classes.fit(corpus, self.model.enroll, self.model.config.reference_frames)


class SpeakerObjective(_WithSpeakerClasses):
    """Names the speaker of each reference, and the loudest speaker of each mixture."""

    WEIGHTS: ClassVar = {"speaker": 1.0}
    criterion = "confusion"

    def __init__(self, model: BandSplit, weights: Mapping[str, float], speakers: int) -> None:
        super().__init__(model, weights, speakers)
        model.separator.requires_grad_(False)

    def terms(self, batch: Batch, chunking: Chunking) -> Terms:
        whole = torch.full_like(batch.reference_frames, batch.mixture.shape[1] // MEL_HOP)
        enrolled = self.model.enroll(batch.reference, batch.reference_frames)
        heard = self.model.enroll(batch.mixture, whole)
        with full_precision(heard):
            # How often another speaker's reference is nearer to a mixture than its own is.
            cosine, speaker = F.normalize(heard) @ enrolled.T, batch.identity // len(SPEEDS)
            strangers = speaker[:, None] != speaker
            nearer = (cosine > cosine.diagonal()[:, None]) & strangers
            terms = {"confusion": nearer.sum() / strangers.sum().clamp(min=1)}
            # Held-out speakers have no class.
            if not self.training:
                return terms | {"speaker": torch.zeros_like(terms["confusion"])}
            voices = torch.cat([enrolled, heard])
            return terms | {"speaker": self.classes(voices, batch.identity.repeat(2))}


class ExtractionObjective(_WithSpeakerClasses):
    """Recovers the target's waveform, while the references go on teaching the speaker encoder."""

    WEIGHTS: ClassVar = WAVEFORM_WEIGHTS | {"speaker": 0.5}
    criterion = "distortion"

    def terms(self, batch: Batch, chunking: Chunking) -> Terms:
        voice = self.model.enroll(batch.reference, batch.reference_frames)
        estimate = self.model(batch.mixture, voice, chunking)[:, MEL_HOP:]
        with full_precision(estimate):
            terms = waveform_terms(estimate, batch.target[:, :-MEL_HOP], batch.mixture)
            if self.training:
                terms["speaker"] = self.classes(voice, batch.identity)
        return terms
