"""The WebSocket protocol for live PCM. docs/service.md describes it."""

import asyncio
import math
import time
from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.types import Message
from starlette.websockets import WebSocket, WebSocketDisconnect

from streamtse.errors import CapacityError, SettingError
from streamtse.runtime.async_stream import AsyncStream
from streamtse.runtime.audio.packets import Pcm
from streamtse.serve.failures import REFUSED, describe
from streamtse.serve.options import StreamOptions
from streamtse.serve.service import NO_TOKEN, SHUTTING_DOWN, Service

DONE, IDLE, DISCONNECTED, RESTARTING = 1000, 1001, 1006, 1012
# At shutdown, a message that arrives within this time was already in flight, and is processed.
IN_FLIGHT_SECONDS = 0.005
# A long message is processed in blocks, to keep replies small and to notice a disconnect early.
BLOCK_BYTES = 65_536


class Start(StreamOptions):
    """The client's first message: its token, its audio format and the stream's options."""

    token: str | None = None
    sample_rate: int = 16_000
    channels: int = 1
    pcm: Pcm = "s16le"


class Control(BaseModel):
    """A message that changes an open stream's settings, or ends the stream."""

    model_config = ConfigDict(extra="forbid", strict=True)
    type: Literal["set", "flush"]
    bypass: bool | None = None
    max_attenuation_db: float | None = Field(None, ge=0)


class Session:
    """Serves one WebSocket connection, which carries one live stream."""

    def __init__(self, service: Service, socket: WebSocket) -> None:
        self._service, self._socket, self._settings = service, socket, service.settings
        self._receiving: asyncio.Future[Message] | None = None

    async def run(self) -> None:
        """Serve the connection to its end, and tell the client why it closed."""
        if self._settings.refusal(self._socket):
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
        self._service.ended.labels("stream", code).inc()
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
            start = _parse(Start, await self._opening_message())
        if not self._settings.accepts(self._socket, start.token):
            raise SettingError(NO_TOKEN)
        with self._service.admitted("stream"):
            reference = await self._opening_message()
            if not isinstance(reference, bytes):
                raise SettingError("The second message must be binary: the reference's audio file.")
            voice, extractor = await self._service.voice(reference), self._service.extractor
            options = start.model_dump(exclude={"token"}, exclude_none=True)
            async with await extractor.open_async(voice, **options) as live:
                del reference, voice  # the stream holds all that it needs
                facts: dict[str, Any] = {
                    "chunk_ms": extractor.chunk_ms,
                    "max_streams": extractor.max_streams,
                }
                facts["delay_seconds"] = live.stream.delay_seconds
                await self._send({"type": "ready", **facts})
                code = await self._relay(live)
                await self._reply(live, await live.flush())
        return code

    async def _opening_message(self) -> bytes | str:
        if (message := await self._receive(self._settings.greeting_seconds)) is None:
            raise CapacityError(SHUTTING_DOWN) if self._draining.done() else TimeoutError
        return message

    async def _relay(self, live: AsyncStream) -> int:
        """Process messages until the stream should be flushed. Return the close code."""
        drain_deadline = math.inf
        while time.monotonic() < drain_deadline:
            message = await self._receive(self._settings.idle_seconds)
            if message is None:
                break
            if isinstance(message, bytes):
                for offset in range(0, len(message), BLOCK_BYTES):
                    began = time.perf_counter()
                    output = await live.push(message[offset : offset + BLOCK_BYTES])
                    if chunks := len(live.stream.activities):
                        self._service.chunk_seconds.observe((time.perf_counter() - began) / chunks)
                    await self._reply(live, output)
            elif _apply(_parse(Control, message), live) == "flush":
                return DONE
            if self._draining.done():
                drain_deadline = min(
                    drain_deadline, time.monotonic() + self._settings.drain_seconds / 2
                )
        return RESTARTING if self._draining.done() else IDLE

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

    async def _reply(self, live: AsyncStream, output: Any) -> None:
        if len(output):
            await self._send(output)
        for activity in live.stream.activities:
            await self._send({"type": "activity", "value": round(activity, 3)})

    async def _send(self, message: bytes | dict[str, Any]) -> None:
        async with asyncio.timeout(self._settings.idle_seconds):
            if isinstance(message, bytes):
                await self._socket.send_bytes(message)
            else:
                await self._socket.send_json(message)


def _parse(kind: Any, message: bytes | str) -> Any:
    if not isinstance(message, str):
        raise SettingError("Expected a JSON text message. Start with one, such as {}.")
    try:
        return kind.model_validate_json(message)
    except ValidationError as error:
        fault = error.errors()[0]
        name = ".".join(map(str, fault["loc"]))[:80] or "message"
        raise SettingError(
            f"Bad {name}: {fault['msg']}. See the protocol's description."
        ) from error


def _apply(control: Control, live: AsyncStream) -> str:
    if control.bypass is not None:
        live.stream.bypass = control.bypass
    if "max_attenuation_db" in control.model_fields_set:
        limit = control.max_attenuation_db
        live.stream.max_attenuation_db = math.inf if limit is None else limit
    return control.type
