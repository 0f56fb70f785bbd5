"""The types of the audio that goes into and comes out of the public API."""

from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Arrays are [frames] or [frames, channels]. Bytes are interleaved PCM.
Audio = ArrayLike | bytes | bytearray | memoryview
# Output is mono: PCM bytes, or an array [frames] with the input's dtype.
Output = bytes | NDArray[np.int16 | np.floating[Any]]
Pcm = Literal["s16le", "f32le"]
Sample = TypeVar("Sample", bound=np.int16 | np.floating[Any])

# What a stream's `flush` returns. That depends on earlier packets, so only the caller can narrow
# it, by annotating the stream as `Stream[bytes]`, for example.
if TYPE_CHECKING:  # Python's own type parameters take a default only from 3.13
    import typing_extensions

    Flushed = typing_extensions.TypeVar("Flushed", bound=Output, default=Output)
else:
    Flushed = TypeVar("Flushed")


class AudioFormat(TypedDict, total=False):
    """The keywords that say how to read audio. `Extractor.open` describes them."""

    channels: int | None
    channel: int | None
    pcm: Pcm


class StreamKeywords(AudioFormat, total=False):
    """The keyword-only options of `Extractor.open`, for the methods that pass them on."""

    max_attenuation_db: float
