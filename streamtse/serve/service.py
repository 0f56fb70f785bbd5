"""What the endpoints share: the model, the metrics and the signal to shut down."""

import asyncio
import io
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, Unpack

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from streamtse.errors import CapacityError
from streamtse.runtime.audio.types import AudioFormat
from streamtse.runtime.extractor import Extractor
from streamtse.runtime.voice import Voice
from streamtse.serve.settings import SPARE_CONNECTIONS, Settings

CHUNK_BUCKETS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.56, 1, 2)
SHUTTING_DOWN = "The service is shutting down. Try again."
NO_TOKEN = "The token is missing or wrong. Send the one that the service was started with."


class Service:
    """Holds the shared extractor, limits concurrent work, and coordinates shutdown."""

    def __init__(self, extractor: Extractor, settings: Settings) -> None:
        self.extractor, self.settings = extractor, settings
        self.draining, self._idle = asyncio.Event(), asyncio.Event()
        self._deadlines: set[asyncio.Timeout] = set()
        self._active = {"stream": 0, "file": 0, "handshake": 0}
        self._limits = {
            "stream": extractor.max_streams,
            "file": settings.max_files,
            "handshake": extractor.max_streams + SPARE_CONNECTIONS,
        }
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "streamtse", "registry": self.registry}
        Gauge("streams", "Streams open", **ours).set_function(lambda: extractor.open_streams)
        Gauge("max_streams", "Streams allowed", **ours).set(extractor.max_streams)
        self.ended = Counter("requests", "Requests ended", ["kind", "code"], **ours)
        self.chunk_seconds = Histogram(
            "chunk_seconds", "A live chunk's wait and work", buckets=CHUNK_BUCKETS, **ours
        )
        self.late_chunks = Counter("late_chunks", "Live chunks done behind real time", **ours)
        self.skipped_chunks = Counter("skipped_chunks", "Live chunks passed to catch up", **ours)

    @contextmanager
    def admitted(self, kind: str) -> Iterator[None]:
        """Reserve capacity for one stream, file or handshake, or raise CapacityError."""
        if self.draining.is_set():
            raise CapacityError(SHUTTING_DOWN)
        if self._active[kind] >= self._limits[kind]:
            raise CapacityError(f"All {self._limits[kind]} {kind}s are in use. Try again later.")
        self._active[kind] += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._active[kind] -= 1
            if not any(self._active.values()):
                self._idle.set()

    @asynccontextmanager
    async def until_drained(self) -> AsyncIterator[None]:
        """Cancel the enclosed work with a CapacityError if it would hold up shutdown."""
        try:
            async with asyncio.timeout(None) as deadline:
                self._deadlines.add(deadline)
                try:
                    yield
                finally:
                    self._deadlines.remove(deadline)
        except TimeoutError as error:
            raise CapacityError(SHUTTING_DOWN) from error

    async def drain(self) -> None:
        """Refuse new work, and wait for open streams to flush."""
        self.draining.set()
        for deadline in self._deadlines:
            deadline.reschedule(asyncio.get_running_loop().time() + self.settings.drain_seconds / 2)
        with suppress(TimeoutError):
            if any(self._active.values()):
                await asyncio.wait_for(self._idle.wait(), self.settings.drain_seconds)

    async def voice(self, file: bytes) -> Voice:
        """Load a voice from an uploaded file's bytes, without blocking the event loop."""
        max_seconds = self.settings.max_reference_seconds
        return await asyncio.to_thread(Voice.load, io.BytesIO(file), max_seconds)

    async def raw_voice(
        self, data: bytes, sample_rate: int | None, **form: Unpack[AudioFormat]
    ) -> Voice:
        """Make a voice from raw PCM, without blocking the event loop."""
        max_seconds = self.settings.max_reference_seconds
        return await asyncio.to_thread(Voice, data, sample_rate, max_seconds=max_seconds, **form)
