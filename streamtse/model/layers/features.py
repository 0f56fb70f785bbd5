"""Causal log-mel features. They are always FP32, because they span 80 dB of power."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.chunking import MEL_HOP, SAMPLE_RATE

MEL_BANDS = 128
WINDOW = 2 * MEL_HOP
BINS = WINDOW // 2 + 1
RANGE_DB = 80.0
POWER_FLOOR = 1e-15
# The lowest reference level. It is RANGE_DB above the power floor, so that silence maps to the
# quietest feature.
LEVEL_FLOOR_DB = -70.0
LEVEL_FALL_DB_PER_FRAME = 3.0 * MEL_HOP / SAMPLE_RATE


def hann() -> Tensor:
    """Return the Hann window [WINDOW], in FP64."""
    return torch.hann_window(WINDOW, dtype=torch.float64)


def mel_filters() -> Tensor:
    """Return Slaney's triangular mel filters [BINS, MEL_BANDS], with area normalisation."""
    log_step = math.log(6.4) / 27
    top = 15 + math.log(SAMPLE_RATE / 2 / 1000) / log_step
    mel = torch.linspace(0, top, MEL_BANDS + 2, dtype=torch.float64)
    edges = torch.where(mel < 15, mel * 200 / 3, 1000 * ((mel - 15) * log_step).exp())
    low, centre, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = torch.linspace(0, SAMPLE_RATE / 2, BINS, dtype=torch.float64)[:, None]
    triangle = torch.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre))
    return (triangle.clamp(min=0) * 2 / (high - low)).float()


def after_silence(samples: Tensor) -> Tensor:
    """Put one hop of zeros before samples [..., samples], as the first frame's history."""
    return F.pad(samples, (MEL_HOP, 0))


def full_precision(x: Tensor) -> AbstractContextManager[Any]:
    """Return a context that turns autocast off on the device of `x`.

    Training's mixed precision would spoil features, codecs and losses.
    """
    kind = x.device.type
    # The context is skipped when autocast is already off, as an export would still record it.
    mixed = not x.is_meta and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if mixed else nullcontext()


def power(spectrum: Tensor) -> Tensor:
    """Turn a spectrum [..., 2 * BINS] of real then imaginary parts into power [..., BINS]."""
    real, imaginary = spectrum.split(BINS, -1)
    return real * real + imaginary * imaginary


def decibels(power: Tensor) -> Tensor:
    """Convert power to decibels, with a floor so that silence stays finite."""
    return power.clamp(min=POWER_FLOOR).log() * (10 / math.log(10))


def frame_shape(db: Tensor) -> Tensor:
    """Normalise decibels [slots, frames, bins] by each frame's own peak.

    The result is roughly centred, and in units of 20 dB, which is about a frame's spread.
    """
    return (db - db.amax(2, keepdim=True)).clamp(min=-60.0) / 20 + 1.5


def recent_peak(db: Tensor, before: Tensor | None) -> Tensor:
    """The peak so far of decibels [slots, frames], which decays slowly, and stops at zero.

    `before` [slots, 1] is that peak at the frame before these.
    """
    peak = torch.cat([torch.zeros_like(db[:, :1]) if before is None else before, db], 1)
    frame = torch.arange(peak.shape[1], device=peak.device)
    age = frame[1:, None] - frame
    fall = torch.where(age >= 0, age * LEVEL_FALL_DB_PER_FRAME, 1e4)
    return (peak[:, None] - fall).amax(2).clamp(min=0)


class Synthesis(nn.Module):
    """Inverts `Features.spectrum` by overlap-add."""

    window: Tensor
    basis: Tensor

    def __init__(self) -> None:
        super().__init__()
        window = hann() / (hann().square() + hann().roll(MEL_HOP).square())
        unit = torch.eye(BINS, dtype=torch.complex128)
        basis = torch.fft.irfft(torch.cat([unit, 1j * unit]), WINDOW) * window
        self.register_buffer("window", window.float(), persistent=False)
        self.register_buffer("basis", basis.float(), persistent=False)

    def forward(self, spectrum: Tensor) -> Tensor:
        """Turn a spectrum [slots, frames, 2 * BINS] into samples [slots, (1 + frames) * hop].

        The last hop is incomplete until the next frame has been added to it.
        """
        with full_precision(spectrum):
            if self.training:  # an FFT is quicker, but cannot be exported to TensorRT
                frames = torch.fft.irfft(torch.complex(*spectrum.split(BINS, 2))) * self.window
            else:
                frames = spectrum @ self.basis
        early, late = (x.flatten(1) for x in frames.split(MEL_HOP, 2))
        return F.pad(early, (0, MEL_HOP)) + F.pad(late, (MEL_HOP, 0))


class Features(nn.Module):
    """Computes log-mel features, normalised by the signal's recent peak."""

    window: Tensor
    fourier: Tensor
    filters: Tensor

    def __init__(self, centre_db: float, unit_db: float) -> None:
        super().__init__()
        self.centre_db, self.unit_db = centre_db, unit_db
        # The Fourier transform is a matrix product, because TensorRT has no DFT operator.
        basis = torch.fft.rfft(torch.diag(hann()))
        fourier = torch.cat([basis.real, basis.imag], 1).float()
        self.register_buffer("window", hann().float(), persistent=False)
        self.register_buffer("fourier", fourier, persistent=False)
        self.register_buffer("filters", mel_filters(), persistent=False)

    def spectrum(self, samples: Tensor) -> Tensor:
        """Return the STFT [slots, frames, 2 * BINS] of samples [slots, (1 + frames) * hop].

        The real parts come first, and then the imaginary parts.
        """
        hops = samples.unflatten(1, (-1, MEL_HOP))
        frames = torch.cat([hops[:, :-1], hops[:, 1:]], 2)
        if self.training:  # the matrix product would take a tenth of the starter's training step
            bins = torch.fft.rfft(frames * self.window)
            return torch.cat([bins.real, bins.imag], 2)
        return frames @ self.fourier

    def mel_db(self, spectrum: Tensor) -> Tensor:
        """Turn a spectrum [slots, frames, 2 * BINS] into decibels [slots, frames, MEL_BANDS]."""
        return decibels(power(spectrum) @ self.filters)

    def relative(self, db: Tensor, level: Tensor) -> Tensor:
        """Turn decibels [slots, frames, bands] into the networks' input, of the same shape.

        They are taken relative to `level` [slots, frames or 1], then floored, centred and scaled.
        """
        return ((db - level[:, :, None]).clamp(min=-RANGE_DB) - self.centre_db) / self.unit_db

    def forward(self, spectrum: Tensor, level: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return a spectrum's features [slots, frames, MEL_BANDS] and levels [slots, frames].

        A frame's level is the peak so far, which decays slowly. `level` [slots, 1] is the level of
        the frame before these. Levels are in decibels above LEVEL_FLOOR_DB, so that a stream's
        state can start at zero.
        """
        db = self.mel_db(spectrum)
        levels = recent_peak(db.amax(2) - LEVEL_FLOOR_DB, level)
        return self.relative(db, levels + LEVEL_FLOOR_DB), levels
