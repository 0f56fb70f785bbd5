"""Keeps the sound above 8 kHz, which the model never hears, at the gain of the octave below it.

Let `dry` be the input, `low` the same at the model's rate, and `wet` the model's output. With
`gain` changing slowly, the stream's output is

    upsample(wet) + gain * (dry - upsample(low))  =  upsample(wet - gain * low) + gain * dry

The second form needs only one resampler.
"""

import numpy as np

from streamtse.chunking import SAMPLE_RATE
from streamtse.runtime.audio.queue import SampleQueue
from streamtse.runtime.audio.samples import Samples

HOP = 128  # 8 ms. It divides every chunk, and is short enough to follow a consonant.
# Each bin's share in the gain. The low ones decide only when the top octave is empty.
WEIGHTS = np.where(np.fft.rfftfreq(HOP, 1 / SAMPLE_RATE) >= 4_000, 1, 1e-4)
# The windowed and weighted transform, as [HOP, real and imaginary parts]. At this size, one matrix
# product is three times as quick as an FFT.
BASIS = np.fft.rfft(np.diag(np.hanning(HOP + 2)[1:-1])) * np.sqrt(WEIGHTS)
BASIS = BASIS.astype(np.complex64).view(np.float32)
SILENT_ENERGY = 1e-20
KEPT_HOPS = 3  # more than the resampler holds back


class HighBand:
    """Restores one stream's sound above 8 kHz. Call `subtract`, then upsample, then `add`."""

    def __init__(self, sample_rate: int) -> None:
        self.model_input = SampleQueue()  # for the stream to fill
        self._ratio = SAMPLE_RATE / sample_rate
        # The gain is linear between these points, which are counted at the model's rate.
        self._times, self._gains = np.array([-HOP, 0]), np.zeros(2)
        self._subtracted, self._added = 0, 0

    def subtract(self, wet: Samples) -> Samples:
        """Measure the gain in the model's next output, and take the input at that gain from it."""
        low = self.model_input.take(len(wet))
        hops = np.zeros((2, len(wet) + -len(wet) % HOP), np.float32)
        hops[:, : len(wet)] = wet, low
        spectra = hops.reshape(2, -1, HOP) @ BASIS
        kept, whole = np.vecdot(spectra, spectra)
        gains = np.sqrt(kept / (whole + SILENT_ENERGY)).clip(max=1)
        start, self._subtracted = self._subtracted, self._subtracted + len(wet)
        ends = start + HOP * np.arange(1, len(gains) + 1)
        self._times = np.concatenate([self._times[-KEPT_HOPS:], ends])
        self._gains = np.concatenate([self._gains[-KEPT_HOPS:], gains])
        return wet - self._gain(start, len(wet), 1) * low

    def add(self, upsampled: Samples, dry: Samples) -> Samples:
        """Add the input back at the same gain, now at the caller's rate."""
        start, self._added = self._added, self._added + len(dry)
        return upsampled + self._gain(start, len(dry), self._ratio) * dry

    def _gain(self, start: int, count: int, ratio: float) -> Samples:
        """Interpolate the gain for `count` samples. `np.interp` takes several times as long."""
        times = self._times / ratio - start
        slopes = np.diff(self._gains) / np.diff(times)
        lines = np.array([self._gains[:-1] - slopes * times[:-1], slopes], np.float32)
        edges = np.ceil(times).clip(0, count).astype(int)
        edges[0], edges[-1] = 0, count
        intercept, slope = lines.repeat(np.diff(edges), 1)
        return intercept + slope * np.arange(count, dtype=np.float32)
