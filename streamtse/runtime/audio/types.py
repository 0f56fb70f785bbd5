"""The types of the audio that goes into and comes out of the public API."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    from streamtse.runtime.voice import Voice

# Arrays are [frames] or [frames, channels]. Bytes are interleaved PCM.
Audio = ArrayLike | bytes | bytearray | memoryview
# Output is mono: PCM bytes, or an array [frames] with the input's dtype.
Output = bytes | NDArray[np.int16 | np.floating[Any]]
Pcm = Literal["s16le", "f32le", "mulaw", "alaw"]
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
    """The keyword-only options of `Extractor.open` that also suit a whole recording."""

    max_attenuation_db: float
    residual: bool


class CallKeywords(TypedDict, total=False):
    """The keyword-only options of `Extractor.open` that only a live stream has."""

    enroll_seconds: float
    on_enroll: Callable[["Voice"], object] | None
    max_lag_seconds: float


class LiveKeywords(StreamKeywords, CallKeywords, total=False):
    """All the keyword-only options of `Extractor.open`."""
