"""A target speaker, as a few seconds of their speech."""

import numpy as np
import soxr
from numpy.typing import ArrayLike

from streamtse.chunking import MEL_HOP, SAMPLE_RATE
from streamtse.errors import VoiceError
from streamtse.runtime.samples import Samples, as_samples, check_rate

MIN_SECONDS, KEPT_SECONDS, MAX_SECONDS = 1, 5, 3600
MIN_SOUND_SECONDS = 0.4
SILENT_RMS = 1e-4
# A hop counts as sound if it is within 30 dB of the loud ones.
SOUND_RATIO = 0.03


def check_reference_length(seconds: float) -> None:
    if not MIN_SECONDS <= seconds <= MAX_SECONDS:
        raise VoiceError(
            f"The reference is {seconds:.2f} s long, but must be {MIN_SECONDS} to {MAX_SECONDS} s. "
            f"Give about {KEPT_SECONDS} s of the person speaking alone."
        )


class Voice:
    """Holds audio, not a model's caches, so one voice works with every bundle."""

    def __init__(self, reference: ArrayLike, sample_rate: int = SAMPLE_RATE) -> None:
        check_rate(sample_rate)
        samples = as_samples(reference)
        check_reference_length(len(samples) / sample_rate)
        samples = _fullest_stretch(soxr.resample(samples, sample_rate, SAMPLE_RATE))
        self.samples: Samples = samples * np.float32(0.5 / np.abs(samples).max())
        self.samples.flags.writeable = False


def _fullest_stretch(samples: Samples) -> Samples:
    """The first stretch of up to KEPT_SECONDS that has the most sound in it."""
    hops = samples[: len(samples) // MEL_HOP * MEL_HOP].reshape(-1, MEL_HOP)
    rms = hops.std(1)
    needed = round(MIN_SOUND_SECONDS * SAMPLE_RATE / MEL_HOP)
    # Not the very loudest hop, which may be a click.
    sound = rms > max(SILENT_RMS, SOUND_RATIO * np.sort(rms)[-needed])
    kept = min(KEPT_SECONDS * SAMPLE_RATE // MEL_HOP, len(hops))
    counts = np.convolve(sound, np.ones(kept), "valid")
    if counts.max() < needed:
        raise VoiceError(
            f"The reference is silent, or has under {MIN_SOUND_SECONDS} s of sound. "
            f"Give about {KEPT_SECONDS} s of the person speaking alone."
        )
    return hops[counts.argmax() :][:kept].ravel()
