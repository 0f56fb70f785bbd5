"""A stream for asyncio: the model runs in a thread, and never blocks the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Generic, Self, overload

from numpy.typing import NDArray

from streamtse.runtime.attributes import CheckedAttributes
from streamtse.runtime.audio.types import Audio, Flushed, Output, Sample
from streamtse.runtime.stream import Stream


class AsyncStream(CheckedAttributes, Generic[Flushed]):  # noqa: UP046 (see Flushed)
    """Made by `Extractor.open_async`. Settings and measures are those of its `stream`."""

    _how_to_change = (
        "Set bypass and max_attenuation_db on its `stream`. For another voice or format, open "
        "another stream."
    )

    def __init__(self, stream: Stream[Flushed], threads: Executor) -> None:
        self._stream, self._threads, self._in_order = stream, threads, asyncio.Lock()

    @property
    def stream(self) -> Stream[Flushed]:
        """The underlying stream, which has the controls and measures."""
        return self._stream

    @overload
    async def push(self, packet: NDArray[Sample]) -> NDArray[Sample]: ...

    @overload
    async def push(self, packet: bytes | bytearray) -> bytes: ...

    @overload
    async def push(self, packet: Audio) -> Output: ...

    async def push(self, packet: Audio) -> Output:
        """Take a packet, and return the output that is ready, which may be empty."""
        async with self._in_order:
            stream = self.stream
            samples = stream._admit(packet)
            if stream._open_cutter().completes_chunk(len(samples)):
                return await self._in_thread(stream._run, samples)
            return stream._run(samples)

    async def flush(self) -> Flushed:
        """Return the rest of the output, and end the stream."""
        async with self._in_order:
            return await self._in_thread(self.stream.flush)

    def close(self) -> None:
        """End the stream, and drop the rest of the output."""
        self.stream.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    async def _in_thread[Result](
        self, function: Callable[..., Result], *arguments: object
    ) -> Result:
        try:
            return await asyncio.wrap_future(self._threads.submit(function, *arguments))
        except asyncio.CancelledError:
            self.close()  # that call's output is lost, so the stream could not stay aligned
            raise
