"""Resampling with little delay, by FFmpeg's polyphase filter, with state kept between packets."""

import math

import numpy as np

from streamtse.chunking import SAMPLE_RATE
from streamtse.runtime.audio.samples import NOTHING, Samples

# A filter holds back half of its length. The one on the way out is the longer, and so the sharper,
# because FFmpeg cannot lower the cutoff when it upsamples, and what is left there is heard.
SECONDS_TO_MODEL, SECONDS_FROM_MODEL = 0.006, 0.010
KAISER_BETA = 6.5  # for a stopband that is 67 dB down
# Divided by the taps, this is how far below Nyquist the cutoff must be for that stopband.
TRANSITION = 5.5


class Resampler:
    """Converts mono audio. Packet size does not change the output, which is aligned with the input.

    `held_seconds` is the most that it holds back.
    """

    def __init__(self, from_rate: int, to_rate: int) -> None:
        self._from_rate, self._to_rate = int(from_rate), int(to_rate)
        self._taken, self._given, self._least_held, self.held_seconds = 0, 0, 0, 0.0
        if from_rate == to_rate:
            return
        import av  # slow to import, and not needed at the model's rate

        lower_rate = min(from_rate, to_rate)
        seconds = SECONDS_TO_MODEL if to_rate == SAMPLE_RATE else SECONDS_FROM_MODEL
        taps = 2 * int(seconds * lower_rate / 2)
        cutoff = 1 - TRANSITION / taps
        options = {"filter_size": taps, "cutoff": cutoff, "kaiser_beta": KAISER_BETA}
        self._frame = av.AudioFrame.from_ndarray
        self._filter = av.AudioResampler(
            "flt", "mono", self._to_rate, options={k: str(x) for k, x in options.items()}, threads=1
        )
        half_length = taps / 2 / min(from_rate, to_rate * cutoff)
        self._least_held = int((half_length - 2 / lower_rate) * to_rate)
        self.held_seconds = half_length + 2 / lower_rate

    def __call__(self, samples: Samples, last: bool = False) -> Samples:
        """Return the output that is ready. With `last`, return all that is still owed."""
        self._taken += len(samples)
        output = samples
        if self._from_rate != self._to_rate and (last or len(samples)):
            if last:  # FFmpeg's own flush returns nothing of audio that is shorter than the filter
                samples = np.pad(samples, (0, math.ceil(3 * self.held_seconds * self._from_rate)))
            frame = self._frame(np.ascontiguousarray(samples)[None], "flt", "mono")
            frame.sample_rate = self._from_rate
            ready = (x.to_ndarray()[0] for x in self._filter.resample(frame))
            owed = round(self._taken * self._to_rate / self._from_rate) - self._given
            output = np.concatenate([NOTHING, *ready])[:owed]
        self._given += len(output)
        return output

    def most_output(self, samples: int) -> int:
        """Return an upper bound on the length of the output for so many more samples."""
        whole = (self._taken + samples) * self._to_rate // self._from_rate
        return whole - self._given - self._least_held
