"""The starter's losses, and the fitting of its codebooks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.chunking import MEL_HOP, Chunking
from streamtse.model.codebooks import nearest
from streamtse.model.codecs import DELAY_SAMPLES, EnvelopeCodec
from streamtse.model.features import LEVEL_FLOOR_DB, after_silence, power
from streamtse.model.startse import StarTSE
from streamtse.train.corpus import Corpus
from streamtse.train.mixing import SPEEDS, Batch

LOSS_WEIGHTS = {"error_db": 1.0, "filter": 10.0, "tokens": 0.5, "speaker": 1.0}
# Errors this far below the target, or below the mixture where there is none, are good enough.
ENOUGH, ENOUGH_WHEN_ABSENT = 1e-3, 1e-2
ABSENT_WEIGHT = 0.5
SPEAKER_SHARPNESS, SPEAKER_SPREAD = 16.0, 0.02
K_MEANS_ROUNDS = 20


def _energy(x: Tensor) -> Tensor:
    return x.square().sum(1) + 1e-9


class Objective(nn.Module):
    """The model with a speaker classifier that only training uses."""

    def __init__(self, model: StarTSE, speakers: int) -> None:
        super().__init__()
        assert isinstance(model.codec, EnvelopeCodec)
        self.model, self._codecs = model, (model.codec,)
        # A class is a speaker's vector plus a speed's, so each example teaches many classes.
        self.speakers = nn.Parameter(
            SPEAKER_SPREAD * torch.randn(speakers, 1, model.config.dimension)
        )
        self.speeds = nn.Parameter(0.005 * torch.randn(len(SPEEDS), model.config.dimension))

    @property
    def codec(self) -> EnvelopeCodec:
        return self._codecs[0]

    def _analyse(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The mixture's spectrum and features, and the target's spectrum and envelope."""
        features = self.model.features
        spectrum = features.spectrum(after_silence(batch.mixture))
        target = features.spectrum(after_silence(batch.target))
        mel, level = features(spectrum)
        target_mel = features.relative(features.mel_db(target), level + LEVEL_FLOOR_DB)
        return spectrum, mel, target, self.codec.envelope(target_mel)

    @torch.no_grad()
    def fit_codebooks(self, batches: list[Batch]) -> None:
        """Residual k-means on the targets' envelopes."""
        residual = torch.cat([self._analyse(batch)[3].flatten(0, 1) for batch in batches])
        for entries in self.model.codebooks.entries:
            entries.copy_(residual[torch.linspace(0, len(residual) - 1, len(entries)).long()])
            for _ in range(K_MEANS_ROUNDS):
                members = F.one_hot(nearest(residual, entries), len(entries)).float()
                entries.copy_((members.T @ residual + entries) / (members.sum(0)[:, None] + 1))
            residual = residual - entries[nearest(residual, entries)]

    @torch.no_grad()
    def fit_speakers(self, corpus: Corpus) -> None:
        """Start each class at its speaker's voice, so that a trained model is not torn up."""
        frames, voices = self.model.config.reference_frames, []
        for speakers in torch.arange(len(self.speakers), device=self.speakers.device).split(32):
            reference = corpus.cut(speakers, torch.zeros_like(speakers), frames * MEL_HOP)
            features = self.model.log_mel(reference)
            voices.append(self.model.enroll(features, torch.full_like(speakers, frames)).voice)
        self.speakers.copy_(SPEAKER_SPREAD * torch.cat(voices)[:, None])  # type: ignore[arg-type]

    def forward(self, batch: Batch, chunking: Chunking) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss, and its terms for the log."""
        model, device = self.model, batch.mixture.device.type
        spectrum, mel, target_spectrum, envelope = self._analyse(batch)
        reference = model.log_mel(batch.reference)
        true_tokens = model.codebooks.quantise(envelope)
        tokens = model.codebooks.quantise(self.codec.envelope(mel))
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda", cache_enabled=False):
            enrolment = model.enroll(reference, batch.reference_frames)
            context = model.context(mel, enrolment, chunking)
            # True tokens as input would give the target away, and a stream has only its own.
            # So SELM reads its own guesses, first made from the mixture's tokens.
            with torch.no_grad():
                tokens = model.logits(context, tokens, enrolment, chunking).argmax(3)
            logits = model.logits(context, tokens, enrolment, chunking)
            latents = model.latents(context, logits.argmax(3), enrolment, chunking)
        filter_logits = self.codec.filter_logits(latents, spectrum)
        settled = slice(DELAY_SAMPLES, -DELAY_SAMPLES)
        estimate = self.codec.synthesise(filter_logits, spectrum)[:, settled]
        target, mixture = (after_silence(x)[:, settled] for x in (batch.target, batch.mixture))

        error, present = _energy(estimate - target), target.any(1)
        error_db = torch.where(
            present,
            10 * (error / _energy(target) + ENOUGH).log10(),
            10 * (error / _energy(mixture) + ENOUGH_WHEN_ABSENT).log10() * ABSENT_WEIGHT,
        )
        wanted, unwanted = power(target_spectrum).sqrt(), power(spectrum - target_spectrum).sqrt()
        magnitude = wanted + unwanted + 1e-9
        assert enrolment.voice is not None
        identities = (self.speakers + self.speeds).flatten(0, 1)
        similarity = F.normalize(enrolment.voice) @ F.normalize(identities).T
        terms = {
            "error_db": error_db.mean(),
            "filter": F.binary_cross_entropy_with_logits(
                filter_logits, wanted / magnitude, magnitude / magnitude.mean((1, 2), keepdim=True)
            ),
            "tokens": F.cross_entropy(logits.flatten(0, 2), true_tokens.flatten()),
            "speaker": F.cross_entropy(SPEAKER_SHARPNESS * similarity, batch.identity),
        }
        loss = torch.stack([LOSS_WEIGHTS[name] * term for name, term in terms.items()]).sum()
        return loss, {name: term.detach() for name, term in terms.items()}
