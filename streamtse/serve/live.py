"""The WebSocket protocol for live PCM. docs/service.md describes it."""

import asyncio
import math
import time
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

from starlette.types import Message
from starlette.websockets import WebSocket, WebSocketDisconnect

from streamtse.errors import AudioError, CapacityError, SettingError
from streamtse.runtime.async_stream import AsyncStream
from streamtse.runtime.stream import Stream
from streamtse.runtime.voice import Voice
from streamtse.serve.connection_log import ConnectionLog
from streamtse.serve.failures import REFUSED, describe
from streamtse.serve.messages import CONTROL, START, ChangeVoice, Enroll, Reference, Set, parse
from streamtse.serve.service import NO_TOKEN, SHUTTING_DOWN, Service

DONE, IDLE, DISCONNECTED, RESTARTING = 1000, 1001, 1006, 1012
REASONS = {
    DONE: "The client flushed.",
    IDLE: "The client was idle.",
    DISCONNECTED: "The client left without a flush.",
    RESTARTING: "The service is shutting down.",
}
# At shutdown, a message that arrives within this time was already in flight, and is processed.
IN_FLIGHT_SECONDS = 0.005
# A long message is processed in blocks, to keep replies small and to notice a disconnect early.
BLOCK_BYTES = 65_536


class Session:
    """Serves one WebSocket connection, which carries one live stream."""

    def __init__(self, service: Service, socket: WebSocket) -> None:
        self._service, self._socket, self._settings = service, socket, service.settings
        self._receiving: asyncio.Future[Message] | None = None
        self._log = ConnectionLog(service, "stream")
        self._counts = {"late_chunks": 0, "skipped_chunks": 0}
        self._announced: Voice | None = None  # the voice that the client knows to be in use

    async def run(self) -> None:
        """Serve the connection to its end, and tell the client why it closed."""
        if refusal := self._settings.refusal(self._socket):
            self._log.end(REFUSED, refusal)
            await self._socket.close(REFUSED)  # before the handshake, this is an HTTP 403
            return
        await self._socket.accept()
        self._draining, fault = asyncio.ensure_future(self._service.draining.wait()), None
        try:
            code = await self._run_protocol()
        except TimeoutError:
            code, fault = REFUSED, "Timed out. Keep sending and reading."
        except WebSocketDisconnect:
            code = DISCONNECTED
        except Exception as error:
            _, code, fault = describe(error)
        finally:
            self._draining.cancel()
            if self._receiving:
                self._receiving.cancel()
        self._log.end(code, fault or REASONS[code], **self._counts)
        if code != DISCONNECTED:
            with suppress(WebSocketDisconnect, OSError, RuntimeError):
                async with asyncio.timeout(self._settings.handshake_seconds):
                    await self._socket.send_json(
                        {"type": "error", "message": fault} if fault else {"type": "done"}
                    )
                    await self._socket.close(code)

    async def _run_protocol(self) -> int:
        if self._socket.query_params:
            raise SettingError("This address takes no query. Put options in the first message.")
        with self._service.admitted("handshake"):
            self._start = start = parse(START, await self._opening_message())
        if not self._settings.accepts(self._socket, start.token):
            raise SettingError(NO_TOKEN)
        extractor = self._service.extractor
        with self._service.admitted("stream"):
            if start.reference != "none":
                self._announced = await self._voice(start.reference, await self._opening_message())
            async with await extractor.open_async(self._announced, **start.keywords()) as live:
                self._log.event(f"started with {start!r}")
                facts = {
                    "id": self._log.id,
                    "chunk_ms": extractor.chunk_ms,
                    "max_streams": extractor.max_streams,
                    "delay_seconds": live.stream.delay_seconds,
                }
                await self._send({"type": "ready", **facts})
                code = await self._relay(live)
                await self._reply(live.stream, await live.flush())
        return code

    async def _voice(self, kind: Reference, message: bytes | str) -> Voice:
        if not isinstance(message, bytes):
            raise SettingError(
                'This message must be binary: the reference. To send none, set "reference": "none".'
            )
        if kind == "file":
            return await self._service.voice(message)
        form = self._start.model_dump(include={"channels", "channel", "pcm"})
        return await self._service.raw_voice(message, self._start.sample_rate, **form)

    async def _opening_message(self) -> bytes | str:
        if (message := await self._receive(self._settings.greeting_seconds)) is None:
            raise CapacityError(SHUTTING_DOWN) if self._draining.done() else TimeoutError
        return message

    async def _relay(self, live: AsyncStream) -> int:
        """Process messages until the stream should be flushed. Return the close code."""
        drain_deadline = math.inf
        expected: Reference = "none"  # whether the next message is a reference, and of what kind
        while time.monotonic() < drain_deadline:
            message = await self._receive(self._settings.idle_seconds)
            if message is None:
                break
            if expected != "none":
                await self._change_voice(live.stream, self._voice(expected, message))
                expected = "none"
            elif isinstance(message, bytes):
                await self._push(live, message)
            else:
                self._log.event(f"received {(control := parse(CONTROL, message))!r}")
                match control:
                    case ChangeVoice(reference="none"):
                        live.stream.voice = self._announced = None
                    case ChangeVoice():
                        expected = control.reference
                    case Enroll():
                        await self._change_voice(live.stream, live.enroll())
                    case Set():
                        _apply(control, live.stream)
                        if control.type == "flush":
                            return DONE
            if self._draining.done():
                drain_deadline = min(
                    drain_deadline, time.monotonic() + self._settings.drain_seconds / 2
                )
        return RESTARTING if self._draining.done() else IDLE

    async def _push(self, live: AsyncStream, audio: bytes) -> None:
        for offset in range(0, len(audio), BLOCK_BYTES):
            began = time.perf_counter()
            output = await live.push(audio[offset : offset + BLOCK_BYTES])
            if chunks := len(live.stream.activities):
                self._service.chunk_seconds.observe((time.perf_counter() - began) / chunks)
            await self._reply(live.stream, output)

    async def _change_voice(self, stream: Stream, voice: Awaitable[Voice]) -> None:
        """An unusable voice does not end the call, which goes on as it was."""
        try:
            stream.voice = await asyncio.to_thread(self._service.extractor.enroll, await voice)
        except AudioError as error:
            self._log.event(f"refused a voice: {str(error)!r}")
            await self._send({"type": "refused", "message": str(error)})
        await self._announce_voice(stream)

    async def _announce_voice(self, stream: Stream) -> None:
        if stream.voice is not self._announced:
            self._announced = stream.voice
            self._log.event("enrolled")
            await self._send({"type": "enrolled"})

    async def _receive(self, seconds: float) -> bytes | str | None:
        """Return the next message, or None if the client is idle or the service is closing."""
        self._receiving = task = asyncio.ensure_future(self._socket.receive())
        await asyncio.wait([task, self._draining], timeout=seconds, return_when="FIRST_COMPLETED")
        if not task.done():
            await asyncio.wait([task], timeout=IN_FLIGHT_SECONDS)
        if not task.done():
            return None
        message, self._receiving = task.result(), None  # the task would keep the message alive
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect(message["code"])
        data = message["text"] if message.get("bytes") is None else message["bytes"]
        if len(data) > self._settings.max_message_bytes:
            raise SettingError(
                f"A message may have {self._settings.max_message_bytes} bytes at most."
            )
        return data

    async def _reply(self, stream: Stream, output: Any) -> None:
        if not (len(output) or stream.activities):  # most packets complete no chunk
            return
        late, skipped = stream.late_chunks, stream.skipped_chunks
        self._service.late_chunks.inc(late - self._counts["late_chunks"])
        self._service.skipped_chunks.inc(skipped - self._counts["skipped_chunks"])
        self._counts = {"late_chunks": late, "skipped_chunks": skipped}
        await self._announce_voice(stream)
        if len(output):
            await self._send(output)
        timing = self._counts | {"lag_seconds": round(stream.lag_seconds, 3)}
        for activity in stream.activities:
            await self._send({"type": "activity", "value": round(activity, 3), **timing})

    async def _send(self, message: bytes | dict[str, Any]) -> None:
        async with asyncio.timeout(self._settings.idle_seconds):
            if isinstance(message, bytes):
                await self._socket.send_bytes(message)
            else:
                await self._socket.send_json(message)


def _apply(control: Set, stream: Stream) -> None:
    if control.bypass is not None:
        stream.bypass = control.bypass
    if control.residual is not None:
        stream.residual = control.residual
    if "max_attenuation_db" in control.model_fields_set:
        limit = control.max_attenuation_db
        stream.max_attenuation_db = math.inf if limit is None else limit
