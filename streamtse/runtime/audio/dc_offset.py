"""Removes a DC offset, which a model would hear as a loud, low sound."""

from functools import lru_cache

import numpy as np

from streamtse.chunking import GRID_SAMPLES, MEL_HOP
from streamtse.runtime.audio.samples import Samples

# A mean this many standard errors from zero is not chance, even for white noise.
STANDARD_ERRORS = 8


class OffsetRemover:
    """Centres the chunks of one stream. Audio that has no offset passes through bit for bit.

    A high-pass filter would change all audio, and would take time to settle. Each chunk is known
    whole before the model reads it, so its own mean can be taken out instead.
    """

    def __init__(self) -> None:
        self._offset: float | None = None  # None until an offset has been seen.

    def __call__(self, chunk: Samples) -> Samples:
        before = self._offset
        if len(chunk) < GRID_SAMPLES:  # The end of a stream may be too short to measure.
            return chunk if before is None else chunk - np.float32(before)
        offset = float(chunk @ _weights(len(chunk)))
        if before is None and offset**2 * len(chunk) <= STANDARD_ERRORS**2 * chunk.var():
            return chunk
        self._offset, centred = offset, chunk - np.float32(offset)
        if before is not None:  # A step from one estimate to the next would click.
            centred[:MEL_HOP] += np.linspace(offset - before, 0, MEL_HOP, dtype=np.float32)
        return centred


@lru_cache(4)
def _weights(length: int) -> Samples:
    """Return a Hann window that sums to 1. In a plain mean, a part of a cycle would count as DC."""
    window = np.hanning(length)
    return (window / window.sum()).astype(np.float32)
