"""Losses on a model's output samples."""

import torch
from torch import Tensor

from streamtse.chunking import MEL_HOP
from streamtse.model.batch import Terms
from streamtse.model.layers.features import WINDOW

# Errors this far below the target, or below the mixture where there is none, are good enough.
ENOUGH, ENOUGH_WHEN_ABSENT = 1e-2, 1e-2
# A leaked voice is a nuisance and a deleted one is lost data, so leaks count for less.
ABSENT_WEIGHT = 0.5
SPEECH_RANGE, FREE_SHORTFALL_DB = 1e-3, 3.0
# A target this far below its mixture is only a pause's background, and counts as absent.
INAUDIBLE = 1e-3
COMPRESSION = 0.3
RESOLUTIONS = (128, 512, 1024)  # windows that resolve a plosive, and then each harmonic
WAVEFORM_WEIGHTS = {"error_db": 1.0, "shortfall_db": 0.7, "spectrum": 10.0}


def _energy(x: Tensor) -> Tensor:
    return x.square().sum(-1) + 1e-12


def waveform_terms(estimate: Tensor, target: Tensor, mixture: Tensor) -> Terms:
    """The terms of WAVEFORM_WEIGHTS, and their sum as `distortion`. All are [examples, samples]."""
    present = _energy(target) > INAUDIBLE * _energy(mixture)
    error = _energy(estimate - target)
    error_db = torch.where(
        present,
        10 * (error / _energy(target) + ENOUGH).log10(),
        10 * (error / _energy(mixture) + ENOUGH_WHEN_ABSENT).log10() * ABSENT_WEIGHT,
    )
    terms = {
        "error_db": error_db.mean(),
        "shortfall_db": (_shortfall_db(estimate, target) * present).mean(),
        "spectrum": _spectral_error(estimate, target, mixture),
    }
    weighted = [WAVEFORM_WEIGHTS[name] * x for name, x in terms.items()]
    return terms | {"distortion": torch.stack(weighted).sum()}


def magnitude_terms(estimate: Tensor, target: Tensor, mixture: Tensor) -> Terms:
    """The terms that ignore phase, for a model that makes speech anew."""
    present = _energy(target) > INAUDIBLE * _energy(mixture)
    errors = [_spectral_error(estimate, target, mixture, size) for size in RESOLUTIONS]
    return {
        "shortfall_db": (_shortfall_db(estimate, target) * present).mean(),
        "spectrum": torch.stack(errors).mean(),
    }


def _shortfall_db(estimate: Tensor, target: Tensor) -> Tensor:
    """How far the target's speech frames come out too quiet. The error in dB barely sees this."""
    found, wanted = (_energy(x.unflatten(1, (-1, MEL_HOP))) for x in (estimate, target))
    speech = wanted > SPEECH_RANGE * wanted.amax(1, keepdim=True)
    shortfall = (-10 * (found / wanted + 1e-4).log10() - FREE_SHORTFALL_DB).relu()
    return (shortfall * speech).sum(1) / speech.sum(1).clamp(min=1)


def _spectral_error(
    estimate: Tensor, target: Tensor, mixture: Tensor, size: int = WINDOW
) -> Tensor:
    """The error in compressed magnitudes, which gives consonants a say beside loud vowels."""
    window = torch.hann_window(size, device=estimate.device)
    scale = mixture.std(1, keepdim=True) * window.norm() + 1e-9

    def compressed(x: Tensor) -> Tensor:
        spectrum = torch.fft.rfft((x / scale).unfold(1, size, size // 2) * window)
        return (spectrum.real.square() + spectrum.imag.square() + 1e-6) ** (COMPRESSION / 2)

    return (compressed(estimate) - compressed(target)).abs().mean()
