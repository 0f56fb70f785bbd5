"""Mixes a stream's own input back in, for bypass and for the limit on attenuation."""

from collections import deque

import numpy as np

from streamtse.runtime.audio.samples import NOTHING, Samples

FADE_SECONDS = 0.01


class Blend:
    """Works at the caller's rate, so that a bypass gives back exactly what went in."""

    def __init__(self, sample_rate: int) -> None:
        self.owed = 0  # samples taken in and not yet given back
        self._dry: deque[Samples] = deque()
        self._step = 1 / (FADE_SECONDS * sample_rate)
        self._share: float | None = None

    def remember(self, samples: Samples) -> None:
        """Keep input samples until the output that matches them is ready."""
        if len(samples):
            self._dry.append(samples.copy())  # the caller may reuse its buffer
            self.owed += len(samples)

    def __call__(self, wet: Samples, share: float) -> Samples:
        """Move the model's next output this share of the way to the input that it came from."""
        if not len(wet):
            return NOTHING
        waiting = np.concatenate(self._dry)
        dry, self._dry, self.owed = (
            waiting[: len(wet)],
            deque([waiting[len(wet) :].copy()]),
            self.owed - len(wet),
        )
        before = share if self._share is None else self._share
        if before == share == 0:
            self._share = share
            return wet
        reach = np.arange(1, len(wet) + 1) * self._step
        shares = np.clip(share, before - reach, before + reach)
        self._share = float(shares[-1])
        return (shares * dry + (1 - shares) * wet).astype(np.float32)
