"""Reading audio files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from streamtse.chunking import SAMPLE_RATE
from streamtse.errors import AudioError

Samples = NDArray[np.float32]


def read_model_rate(path: Path) -> Samples:
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return soxr.resample(samples.mean(1), rate, SAMPLE_RATE)
