"""Mixes a stream's own input with the target's voice: for bypass, limits and the residual."""

import numpy as np

from streamtse.runtime.audio.samples import Samples

FADE_SECONDS = 0.01


class Blend:
    """A dry/wet mixer: dry is a stream's input, and wet is the voice extracted from it.

    It works at the caller's rate, so that a bypass gives back exactly what went in.
    """

    def __init__(self, sample_rate: int) -> None:
        self._step = 1 / (FADE_SECONDS * sample_rate)
        self._gains: tuple[float, float] | None = None

    def __call__(self, dry: Samples, wet: Samples, dry_gain: float, wet_gain: float) -> Samples:
        """Return the weighted sum of the two signals. Changed gains fade in."""
        if not len(wet):
            return wet
        gains = dry_gain, wet_gain
        before, self._gains = self._gains or gains, gains
        if before == gains:
            return wet if gains == (0, 1) else dry_gain * dry + wet_gain * wet
        reach = np.arange(1, len(wet) + 1) * self._step
        dry_gains, wet_gains = (
            np.clip(new, old - reach, old + reach) for old, new in zip(before, gains, strict=True)
        )
        self._gains = float(dry_gains[-1]), float(wet_gains[-1])
        return (dry_gains * dry + wet_gains * wet).astype(np.float32)
