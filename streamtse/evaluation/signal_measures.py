"""Metrics that are computed from the signals alone, with no pretrained model."""

import fast_bss_eval.numpy
import numpy as np

from streamtse.runtime.audio.samples import Samples

LIMIT_DB = 100
# An output this far below its mixture is the paper's null output.
NULL_DB = -60
FRAME_SAMPLES, SPEECH_RANGE_DB, LOST_DB = 320, 30, 10


def si_sdr(estimate: Samples, target: Samples) -> float:
    """Return the scale-invariant signal-to-distortion ratio in dB, clamped to LIMIT_DB."""
    if not estimate.any():
        return -LIMIT_DB
    pair = (x[None].astype(np.float64) for x in (target, estimate))
    return float(fast_bss_eval.numpy.si_sdr(*pair, zero_mean=True, clamp_db=LIMIT_DB)[0])


def gain_db(output: Samples, mixture: Samples) -> float:
    """Return the output's energy relative to the mixture's, in dB."""
    ratio = np.square(output, dtype=np.float64).sum() / np.square(mixture, dtype=np.float64).sum()
    return float(10 * np.log10(max(ratio, 10 ** (-LIMIT_DB / 10))))


def frames_lost(output: Samples, target: Samples) -> float:
    """Return the fraction of the target's speech frames that the output turns down by over 10 dB.

    Frames last 20 ms. They count as speech if they are within 30 dB of the loudest one.
    """
    padded = (np.pad(x, (0, -len(x) % FRAME_SAMPLES)) for x in (output, target))
    found, wanted = (np.square(x, dtype=float).reshape(-1, FRAME_SAMPLES).sum(1) for x in padded)
    speech = wanted >= wanted.max() * 10 ** (-SPEECH_RANGE_DB / 10)
    return float(np.mean(found[speech] < wanted[speech] * 10 ** (-LOST_DB / 10)))


def succeeded(output: Samples, mixture: Samples) -> bool:
    """Return whether the output has the mixture's length and is not almost silent."""
    return len(output) == len(mixture) and gain_db(output, mixture) > NULL_DB
