"""Resampling to and from the model's rate, with state carried between packets."""

from functools import lru_cache

import numpy as np
import soxr

from streamtse.runtime.audio.samples import Samples

PROBE_SECONDS, PROBES_PER_SECOND = 2, 1_000


class Resampler:
    """Resamples a mono stream packet by packet. `last=True` also returns what it held back."""

    def __init__(self, from_rate: int, to_rate: int) -> None:
        self._stream = soxr.ResampleStream(from_rate, to_rate, 1) if from_rate != to_rate else None

    def __call__(self, samples: Samples, last: bool = False) -> Samples:
        if self._stream and (last or len(samples)):
            return self._stream.resample_chunk(samples, last)
        return samples


@lru_cache
def most_held_seconds(from_rate: int, to_rate: int) -> float:
    """soxr works in blocks whose size it does not state, so this is measured."""
    if from_rate == to_rate:
        return 0.0
    stream, held = soxr.ResampleStream(from_rate, to_rate, 1), 0.0
    probe = np.zeros(from_rate // PROBES_PER_SECOND, np.float32)
    for _ in range(PROBE_SECONDS * PROBES_PER_SECOND):
        stream.resample_chunk(probe)
        held = max(held, stream.delay())
    return held / to_rate + 1 / PROBES_PER_SECOND
