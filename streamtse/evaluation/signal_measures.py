"""Measures that need only the signals."""

import fast_bss_eval.numpy
import numpy as np

from streamtse.runtime.audio.samples import Samples

LIMIT_DB = 100
# An output this far below its mixture is the paper's null output.
NULL_DB = -60
FRAME_SAMPLES, SPEECH_RANGE_DB, LOST_DB = 320, 30, 10


def si_sdr(estimate: Samples, target: Samples) -> float:
    if not estimate.any():
        return -LIMIT_DB
    pair = (x[None].astype(np.float64) for x in (target, estimate))
    return float(fast_bss_eval.numpy.si_sdr(*pair, zero_mean=True, clamp_db=LIMIT_DB)[0])


def gain_db(output: Samples, heard: Samples) -> float:
    ratio = np.square(output, dtype=np.float64).sum() / np.square(heard, dtype=np.float64).sum()
    return float(10 * np.log10(max(ratio, 10 ** (-LIMIT_DB / 10))))


def frames_lost(output: Samples, target: Samples) -> float:
    """The share of the target's 20 ms frames, within 30 dB of its peak, that are 10 dB down."""
    padded = (np.pad(x, (0, -len(x) % FRAME_SAMPLES)) for x in (output, target))
    found, wanted = (np.square(x, dtype=float).reshape(-1, FRAME_SAMPLES).sum(1) for x in padded)
    speech = wanted >= wanted.max() * 10 ** (-SPEECH_RANGE_DB / 10)
    return float(np.mean(found[speech] < wanted[speech] * 10 ** (-LOST_DB / 10)))


def succeeded(output: Samples, mixture: Samples) -> bool:
    return len(output) == len(mixture) and gain_db(output, mixture) > NULL_DB
