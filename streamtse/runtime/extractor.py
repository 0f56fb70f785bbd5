"""A loaded bundle, shared by any number of voices and streams."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack, cast, overload
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from streamtse.errors import AudioError, SettingError
from streamtse.io.signatures import file_kind
from streamtse.runtime.attributes import CheckedAttributes
from streamtse.runtime.audio.packets import Packets, rate_or_default
from streamtse.runtime.audio.samples import Samples
from streamtse.runtime.audio.types import (
    Audio,
    AudioFormat,
    Flushed,
    LiveKeywords,
    Output,
    Pcm,
    Sample,
    StreamKeywords,
)
from streamtse.runtime.backends.base import Array, Backend
from streamtse.runtime.backends.registry import load_backend
from streamtse.runtime.enrolment import ENROLL_SECONDS, Enrolment
from streamtse.runtime.forking import ThreadPool
from streamtse.runtime.lag import Lag
from streamtse.runtime.loops.chunk_loop import ChunkLoop, starting_state
from streamtse.runtime.loops.chunker import Chunker, Loop
from streamtse.runtime.loops.published import as_published
from streamtse.runtime.loops.segments import Segmenter
from streamtse.runtime.loops.token_decoder import TokenDecoder
from streamtse.runtime.loops.windows import WindowLoop
from streamtse.runtime.manifest import check_max_streams
from streamtse.runtime.scheduler import Scheduler
from streamtse.runtime.starter_bundle import check_chunk, load_starter
from streamtse.runtime.stream import Stream
from streamtse.runtime.voice import Voice, check_voice

if TYPE_CHECKING:
    from streamtse.runtime.async_stream import AsyncStream

DEFAULT_MAX_STREAMS = 1_024


class Extractor(CheckedAttributes):
    """Extracts one person's voice from a mixture. Threads may share it."""

    _how_to_change = "Give the option to a new Extractor, or to `open`."

    def __init__(
        self,
        bundle: str | os.PathLike[str] | None = None,
        device: str = "auto",
        threads: int | None = None,
        max_streams: int | None = None,
        *,
        chunk_ms: int | None = None,
    ) -> None:
        """Load a bundle, or else the shipped starter for a `chunk_ms` of 80, 160 or 560 (default).

        `threads` defaults to 4, and is capped at the usable cores.
        """
        if bundle is None:
            backend = load_starter(chunk_ms, device, threads, max_streams)
        else:
            backend = check_chunk(load_backend(Path(bundle), device, threads), chunk_ms)
        self._adopt(backend, max_streams)

    @classmethod
    def from_backend(cls, backend: Backend, max_streams: int | None = None) -> Self:
        """Put the chunk loop over any backend: how baselines are timed and parity is checked."""
        extractor = cls.__new__(cls)
        extractor._adopt(backend, max_streams)
        return extractor

    def _adopt(self, backend: Backend, max_streams: int | None) -> None:
        self._backend, manifest = backend, backend.manifest
        limit = check_max_streams(max_streams) or manifest.max_streams or DEFAULT_MAX_STREAMS
        self._scheduler = Scheduler(backend, limit)
        # For asyncio. A stream waits for its turn in a thread, and they start only as needed.
        self._threads = ThreadPool(self.max_streams + 1, "streamtse")
        self._starts: WeakKeyDictionary[Voice, dict[str, Array]] = WeakKeyDictionary()
        if manifest.untrained:
            warnings.warn(
                "This model is untrained: its weights are only a starting point, so its output "
                "will be noise. Train it first, or export --model lauratse.",
                stacklevel=3,
            )

    @property
    def backend(self) -> Backend:
        """The backend that runs the bundle's graphs. It also holds the manifest."""
        return self._backend

    @property
    def chunk_ms(self) -> int | None:
        """The length of a chunk, or None for an offline bundle."""
        return self._backend.manifest.chunk_ms

    @property
    def delay_samples(self) -> int:
        """The 16 kHz samples that are held back after each chunk."""
        return self._backend.manifest.delay_samples

    @property
    def max_streams(self) -> int:
        """The most streams that may be open at once."""
        return self._scheduler.max_streams

    @property
    def open_streams(self) -> int:
        """The number of streams that are open now."""
        return self._scheduler.open_streams

    def enroll(
        self, reference: Audio | Voice, sample_rate: int | None = None, **form: Unpack[AudioFormat]
    ) -> Voice:
        """Learn a voice from that person speaking alone. `form` is as for `open`.

        Given a `Voice`, compute its caches now, so that they delay no chunk later.
        """
        voice = reference if isinstance(reference, Voice) else Voice(reference, sample_rate, **form)
        self._start(voice)
        return voice

    def open(
        self,
        voice: Voice | None = None,
        sample_rate: int | None = None,
        seed: int = 0,
        top_k: int | None = None,
        *,
        channels: int | None = None,
        channel: int | None = None,
        pcm: Pcm = "s16le",
        max_attenuation_db: float = math.inf,
        residual: bool = False,
        enroll_seconds: float = ENROLL_SECONDS,
        on_enroll: Callable[[Voice], object] | None = None,
        max_lag_seconds: float = math.inf,
    ) -> Stream[Flushed]:
        """Start a stream. `top_k` defaults to the model's own; 1 is greedy.

        `channels` are averaged unless one `channel` is chosen. `pcm` is the format of bytes, and
        the rate defaults to 16 kHz, or to 8 kHz for "mulaw" and "alaw".

        With no `voice`, audio passes through until `enroll_seconds` of speech have been heard. The
        stream then enrols from that speech, and calls `on_enroll`. Once the model is more than
        `max_lag_seconds` behind, audio passes through until the stream has caught up.
        """
        manifest, packets = self.backend.manifest, Packets(channels, channel, pcm)
        delay = manifest.chunking.samples + manifest.delay_samples
        enrolment, lag = Enrolment(voice, enroll_seconds, on_enroll), Lag(max_lag_seconds)

        def begin() -> Chunker:
            loop: Loop
            if manifest.decoding:
                loop = WindowLoop(self._begin(TokenDecoder, voice, seed, top_k))
            else:
                loop = self._begin(ChunkLoop, voice, seed, top_k)
            return Chunker(loop, manifest, self._start, enrolment, lag)

        return Stream(
            begin,
            delay,
            rate_or_default(sample_rate, pcm),
            packets,
            max_attenuation_db,
            residual,
            generative=manifest.codec is None or manifest.codec.generative,
            enrolment=enrolment,
            lag=lag,
        )

    async def open_async(
        self,
        voice: Voice | None = None,
        sample_rate: int | None = None,
        seed: int = 0,
        top_k: int | None = None,
        **options: Unpack[LiveKeywords],
    ) -> "AsyncStream[Flushed]":
        """Start a stream for asyncio, with the options of `open`."""
        import asyncio

        from streamtse.runtime.async_stream import AsyncStream

        def open_stream() -> Stream[Flushed]:
            return self.open(voice, sample_rate, seed, top_k, **options)

        stream = await asyncio.wrap_future(self._threads.submit(open_stream))
        return AsyncStream(stream, self._threads)

    @overload
    def extract(
        self,
        mixture: NDArray[Sample],
        voice: Voice,
        sample_rate: int | None = None,
        seed: int = 0,
        top_k: int | None = None,
        **options: Unpack[StreamKeywords],
    ) -> NDArray[Sample]: ...

    @overload
    def extract(
        self,
        mixture: bytes | bytearray,
        voice: Voice,
        sample_rate: int | None = None,
        seed: int = 0,
        top_k: int | None = None,
        **options: Unpack[StreamKeywords],
    ) -> bytes: ...

    @overload
    def extract(
        self,
        mixture: Audio,
        voice: Voice,
        sample_rate: int | None = None,
        seed: int = 0,
        top_k: int | None = None,
        **options: Unpack[StreamKeywords],
    ) -> Output: ...

    def extract(
        self,
        mixture: Audio,
        voice: Voice,
        sample_rate: int | None = None,
        seed: int = 0,
        top_k: int | None = None,
        **options: Unpack[StreamKeywords],
    ) -> Output:
        """Return the target's voice from a whole recording, in the recording's own form."""
        if kind := file_kind(mixture):
            raise AudioError(
                f"The mixture is {kind} file, not raw PCM. Decode it to samples first, or run "
                "`streamtse extract` on the file."
            )
        most, rest = self.extract_pieces(
            [mixture], voice, sample_rate=sample_rate, seed=seed, top_k=top_k, **options
        )
        if isinstance(most, bytes):
            return most + cast(bytes, rest)
        return np.concatenate([most, rest], dtype=most.dtype)

    @overload
    def extract_pieces(
        self,
        pieces: Iterable[NDArray[Sample]],
        voice: Voice,
        sample_rate: int | None = None,
        seed: int = 0,
        top_k: int | None = None,
        **options: Unpack[StreamKeywords],
    ) -> Iterator[NDArray[Sample]]: ...

    @overload
    def extract_pieces(
        self,
        pieces: Iterable[bytes | bytearray],
        voice: Voice,
        sample_rate: int | None = None,
        seed: int = 0,
        top_k: int | None = None,
        **options: Unpack[StreamKeywords],
    ) -> Iterator[bytes]: ...

    @overload
    def extract_pieces(
        self,
        pieces: Iterable[Audio],
        voice: Voice,
        sample_rate: int | None = None,
        seed: int = 0,
        top_k: int | None = None,
        **options: Unpack[StreamKeywords],
    ) -> Iterator[Output]: ...

    def extract_pieces(
        self,
        pieces: Iterable[Audio],
        voice: Voice,
        sample_rate: int | None = None,
        seed: int = 0,
        top_k: int | None = None,
        **options: Unpack[StreamKeywords],
    ) -> Iterator[Output]:
        """Yield the target's voice from a recording that comes in parts, in bounded memory."""
        begin: Callable[..., Stream] = self.open if self.chunk_ms else self._open_offline
        with begin(check_voice(voice), sample_rate, seed, top_k, **options) as stream:
            yield from map(stream.push, pieces)
            yield stream.flush()

    def extract_as_published(
        self, mixture: Audio, reference: Audio, seed: int = 0, top_k: int | None = None
    ) -> Samples:
        """LauraTSE's own procedure, at 16 kHz: it sets the length, and the reference the level."""
        mixture, reference = Packets().read(mixture), Packets().read(reference)
        if not (mixture.any() and reference.any()):
            raise AudioError("The mixture or the reference is silent. Check how it was saved.")
        sampling = self._sampling(seed, top_k)
        return as_published(self.backend, self._scheduler, mixture, reference, *sampling)

    def _open_offline(
        self,
        voice: Voice,
        sample_rate: int | None = None,
        seed: int = 0,
        top_k: int | None = None,
        *,
        max_attenuation_db: float = math.inf,
        residual: bool = False,
        **form: Unpack[AudioFormat],
    ) -> Stream:
        delay, packets = self.backend.manifest.offline.segment_samples, Packets(**form)
        sample_rate = rate_or_default(sample_rate, form.get("pcm", "s16le"))

        def begin() -> Segmenter:
            decoder = self._begin(TokenDecoder, voice, seed, top_k)
            decoder.set_voice(self._start(voice))
            return Segmenter(decoder)

        return Stream(begin, delay, sample_rate, packets, max_attenuation_db, residual)

    def _begin[Driver: (ChunkLoop, TokenDecoder)](
        self, driver: type[Driver], voice: Voice | None, seed: int, top_k: int | None
    ) -> Driver:
        """Give a new stream a slot, and return the loop that will run the model in it."""
        sampling = self._sampling(seed, top_k)
        self._scheduler.check_room()  # before the cost of enrolment
        if voice is not None:
            self._start(voice)  # now, so that it does not delay the first chunk
        return driver(self.backend, self._scheduler, *sampling)

    def _sampling(self, seed: int, top_k: int | None) -> tuple[int, int]:
        most = self.backend.manifest.top_k
        if top_k is not None and top_k not in range(1, most + 1):
            raise SettingError(f"top_k is {top_k}. This model allows 1 to {most}.")
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise SettingError(f"The seed is {seed!r}. Give a whole number, 0 or more.")
        return seed, top_k or most

    def _start(self, voice: Voice) -> dict[str, Array]:
        if voice not in self._starts:
            enrol = TokenDecoder.enroll if self.backend.manifest.decoding else starting_state
            length = self.backend.manifest.reference_samples
            with self._scheduler.turn():
                self._starts[voice] = enrol(self.backend, voice.samples[-length:])
        return self._starts[voice]
