"""The telephone network's 8-bit sample formats, as tables that libsndfile fills in."""

import io
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SUBTYPES = {"mulaw": "ULAW", "alaw": "ALAW"}
TELEPHONE_RATE = 8_000


class Tables(NamedTuple):
    """The 16-bit value of each of the 256 codes, and the code of each value read as unsigned."""

    values: NDArray[np.int16]
    codes: NDArray[np.uint8]


@cache
def tables(pcm: str) -> Tables:
    """Return the tables for "mulaw" or "alaw". A look-up is far quicker than opening a codec."""
    import soundfile

    raw = {"samplerate": TELEPHONE_RATE, "format": "RAW", "subtype": SUBTYPES[pcm]}
    values, _ = soundfile.read(io.BytesIO(bytes(range(256))), dtype="int16", channels=1, **raw)
    soundfile.write(coded := io.BytesIO(), np.arange(2**16, dtype=np.uint16).view(np.int16), **raw)
    return Tables(values, np.frombuffer(coded.getvalue(), np.uint8))
