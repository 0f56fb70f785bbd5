"""The losses of a StarTSE on Mimi, which makes anew what its frozen filter has kept."""

from collections.abc import Mapping
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from streamtse.chunking import GRID_SAMPLES, MEL_HOP, Chunking
from streamtse.model.batch import Batch, Terms
from streamtse.model.codecs.mimi.codec import PEAK_RMS
from streamtse.model.codecs.mimi.past import Past
from streamtse.model.layers.features import after_silence, full_precision
from streamtse.model.startse_mimi.network import HOPS_PER_FRAME, Filtered, StarTSEMimi
from streamtse.train.filter_objective import uncached
from streamtse.train.objective import Objective
from streamtse.train.waveform_losses import magnitude_terms

# Of the latents' loss. Mimi's decoder barely responds to the detail of their semantic half.
SEMANTIC_SHARE = 0.25


class RegenerationObjective(Objective):
    """Recovers the target's latents, and its spectrum as heard through Mimi's frozen decoder."""

    WEIGHTS: ClassVar = {"latents": 1.0, "spectrum": 4.0, "shortfall_db": 0.02, "tokens": 0.05}
    criterion, capturable = "distortion", True

    def __init__(self, model: StarTSEMimi, weights: Mapping[str, float]) -> None:
        super().__init__(model, weights)
        model.filter.requires_grad_(False)
        if not model.selm:
            model.space.requires_grad_(False)

    def _filter(self, batch: Batch, chunking: Chunking) -> tuple[Tensor, Tensor, Tensor]:
        """The mixture's spectrum, and the filter's latents and output, which lags by one hop."""
        model = self.model.filter
        with full_precision(batch.mixture):
            spectrum = model.features.spectrum(after_silence(batch.mixture))
            mel, reference = model.features(spectrum)[0], model.log_mel(batch.reference)
            tokens = model.codebooks.quantise(model.codec.envelope(mel))
        enrolment = model.enroll(reference, batch.reference_frames)
        context = model.context(mel, enrolment, chunking)
        for _ in range(2):  # as in its own training
            tokens = model.logits(context, tokens, enrolment, chunking).argmax(3)
        latents = model.latents(context, tokens, enrolment, chunking)
        return spectrum, latents, self.model.kept(latents, spectrum, chunking)

    @torch.no_grad()
    def _read(self, batch: Batch, chunking: Chunking) -> tuple[Filtered, Tensor, Tensor]:
        """What the model is given, the target's latents, and each frame's weight in their loss."""
        spectrum, latents, kept = self._filter(batch, chunking)
        target, kind = _delayed(batch.target, MEL_HOP), kept.device.type
        # BF16 would round the samples themselves, which adds a hiss 50 dB below them.
        with torch.autocast(kind, torch.float16, kept.is_cuda and torch.is_autocast_enabled(kind)):
            filtered = self.model.analyse(batch.mixture, spectrum, latents, kept, Past())
            wanted = self.model.codec.analyse(target, filtered.scales, Past())
        # The latents of two faint sounds can be far apart, but nobody hears the difference.
        rms = torch.stack([target, kept]).unflatten(2, (-1, GRID_SAMPLES)).std(3).amax(0)
        loudness = rms / (PEAK_RMS * filtered.scales[:, HOPS_PER_FRAME::HOPS_PER_FRAME])
        return filtered, wanted, (4 * loudness).clamp(max=1).sqrt()

    def terms(self, batch: Batch, chunking: Chunking) -> Terms:
        model, terms = self.model, {}
        filtered, wanted, weights = self._read(batch, chunking)
        context = model.context(filtered, chunking)
        tokens = model.space.logits(filtered.latents).argmax(3)
        if model.selm:
            # A stream has only its own tokens, so both language models train on SELM's guesses.
            with torch.no_grad(), uncached(context):
                tokens = model.logits(context, filtered.latents, tokens, chunking).argmax(3)
                true_tokens = model.space.logits(wanted).argmax(3)
            logits = model.logits(context, filtered.latents, tokens, chunking)
            tokens = logits.argmax(3)
            nll = F.cross_entropy(logits.flatten(0, 2), true_tokens.flatten(), reduction="none")
            terms["tokens"] = _weighted(nll.view_as(tokens), weights)
            terms["accuracy"] = _weighted((tokens == true_tokens).float(), weights)
        refined = model.refined(context, filtered.latents, tokens, chunking)
        estimate = model.speak(refined, filtered.scales, Past())
        with full_precision(batch.mixture):
            error = (refined[..., :-HOPS_PER_FRAME] - wanted) / model.space.unit
            semantic, acoustic = (error.abs() + error.square() / 2).chunk(2, 2)
            terms["latents"] = _weighted(acoustic.lerp(semantic, SEMANTIC_SHARE), weights)
            target = _delayed(batch.target, model.codec.spec.delay)
            terms |= magnitude_terms(estimate, target, batch.mixture)
        heard = [self.WEIGHTS[name] * terms[name] for name in self.WEIGHTS if name != "tokens"]
        return terms | {"distortion": torch.stack(heard).sum()}


def _delayed(samples: Tensor, count: int) -> Tensor:
    return F.pad(samples, (count, -count))


def _weighted(values: Tensor, weights: Tensor) -> Tensor:
    """The mean of [examples, frames, any], with a weight for each frame."""
    return (values.mean(2) * weights).sum() / weights.sum().clamp(min=1)
