"""What the runtime accepts as audio."""

from numbers import Integral
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamtse.errors import AudioError, NotFiniteError

Samples = NDArray[np.float32]
NOTHING: Samples = np.zeros(0, np.float32)
MIN_RATE, MAX_RATE = 4_000, 384_000
# Full scale is 1, but unscaled 16-bit values work too. Far beyond this, powers overflow.
MAX_AMPLITUDE = 1e6


class Block(NamedTuple):
    """A span of output at 16 kHz. For a `passthrough` span, the stream returns its input."""

    samples: Samples
    passthrough: bool = False


def as_samples(array: NDArray[np.floating]) -> Samples:
    check_amplitude(array)
    return np.ascontiguousarray(array, np.float32)


def check_amplitude(array: NDArray[np.floating]) -> None:
    if not float(np.abs(array).max(initial=0)) <= MAX_AMPLITUDE:
        raise AudioError(
            f"The audio holds NaN, infinity or values beyond {MAX_AMPLITUDE:g}. "
            "Give samples between -1 and 1."
        )


def finite(output: Samples | None) -> Samples:
    """Return a model's output. Raise if it was lost, or holds NaN or infinity."""
    if output is None or not np.isfinite(output).all():
        raise NotFiniteError(
            "The model produced NaN or infinity. Check the bundle with `streamtse verify`."
        )
    return output


def check_rate(sample_rate: int) -> None:
    """Refuse a sample rate that is not a whole number in the supported range."""
    if not (isinstance(sample_rate, Integral) and MIN_RATE <= sample_rate <= MAX_RATE):
        raise AudioError(
            f"The sample rate is {sample_rate!r}. Give a whole number of hertz from {MIN_RATE} "
            f"to {MAX_RATE}."
        )
