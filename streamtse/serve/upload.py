"""The HTTP endpoint for whole files. They stay in memory, and never reach the disk."""

import asyncio
import io
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, suppress

import soundfile
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from streamtse.audio import AudioFile
from streamtse.errors import AudioError
from streamtse.runtime.audio.samples import Samples
from streamtse.runtime.voice import Voice
from streamtse.serve.options import StreamOptions, parse_query
from streamtse.serve.service import Service
from streamtse.serve.settings import Settings

FIELDS = ("mixture", "reference")
USAGE = "Send a multipart form with two files, mixture and reference. Options go in the query."
REPLY_BLOCK_BYTES = 65_536


class _Reply(Response):
    """A WAV file that counts against the limit on files until the client has read it."""

    def __init__(self, wav: memoryview, admission: ExitStack, seconds: float) -> None:
        super().__init__(wav, media_type="audio/wav", headers={"Cache-Control": "no-store"})
        self._admission, self._seconds = admission, seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._admission, suppress(TimeoutError):
            async with asyncio.timeout(self._seconds):
                await send(
                    {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
                )
                # Send it in blocks, or the server would copy all of it into its write buffer.
                for start in range(0, len(self.body), REPLY_BLOCK_BYTES):
                    block = bytes(self.body[start : start + REPLY_BLOCK_BYTES])
                    await send({"type": "http.response.body", "body": block, "more_body": True})
                await send({"type": "http.response.body"})


async def extract_upload(service: Service, request: Request) -> Response:
    """Handle `POST /v1/extract`: read the mixture and reference, and reply with a WAV file."""
    options = parse_query(request.query_params)
    with ExitStack() as admission:
        admission.enter_context(service.admitted("file"))
        async with service.until_drained():
            mixture, reference = await _read_form(request, service.settings)
            voice = await service.voice(reference)
            del reference  # it may be most of the upload
            wav = await _extract(service, request, mixture, voice, options)
        return _Reply(wav, admission.pop_all(), service.settings.max_upload_seconds)


async def _read_form(request: Request, settings: Settings) -> list[bytes]:
    too_large = HTTPException(413, f"Send at most {settings.max_upload_bytes} bytes, or stream it.")
    if int(request.headers.get("content-length", 0)) > settings.max_upload_bytes:
        raise too_large
    if "multipart/form-data" not in request.headers.get("content-type", "").lower():
        raise HTTPException(415, USAGE)

    async def bounded() -> AsyncGenerator[bytes, None]:
        parts, size = request.stream(), 0
        while part := await asyncio.wait_for(anext(parts, b""), settings.idle_seconds):
            if (size := size + len(part)) > settings.max_upload_bytes:
                raise too_large
            yield part

    parser = MultiPartParser(request.headers, bounded(), max_files=len(FIELDS), max_fields=0)
    parser.spool_max_size = settings.max_upload_bytes
    try:
        form = await asyncio.wait_for(parser.parse(), settings.max_upload_seconds)
    except TimeoutError as error:
        raise HTTPException(408, "The upload stalled. Send it again.") from error
    except (MultiPartException, ValueError) as error:
        raise HTTPException(400, USAGE) from error
    try:
        files = [file for name in FIELDS if isinstance(file := form.get(name), UploadFile)]
        if len(files) < len(FIELDS):
            raise HTTPException(400, USAGE)
        return [await file.read() for file in files]
    finally:
        await form.close()


async def _extract(
    service: Service, request: Request, mixture: bytes, voice: Voice, options: StreamOptions
) -> memoryview:
    settings, wav = service.settings, io.BytesIO()
    # Opening a file may search much of it, which must not hold up live streams.
    source = await asyncio.to_thread(AudioFile, io.BytesIO(mixture), options.channel, "the mixture")
    with source:
        max_seconds = min(settings.max_file_seconds, settings.max_file_samples / source.samplerate)

        def check(seconds: float) -> None:
            if seconds > max_seconds:
                raise HTTPException(
                    413, f"The mixture is over {max_seconds:.0f} s. Cut it, or stream it."
                )

        keywords = options.model_dump(exclude={"channel"}, exclude_none=True)
        blocks = service.extractor.extract_pieces(
            source.pieces(check), voice, source.samplerate, **keywords
        )
        with soundfile.SoundFile(wav, "w", source.samplerate, 1, "PCM_16", format="WAV") as output:
            while (block := await _next_block(blocks)) is not None:
                output.write(block)
                if await request.is_disconnected():
                    raise ClientDisconnect
            if not output.frames:
                raise AudioError(
                    "The mixture holds no samples. Check how it was recorded or saved."
                )
    return wav.getbuffer()


async def _next_block(blocks: Iterator[Samples]) -> Samples | None:
    reading = asyncio.ensure_future(asyncio.to_thread(next, blocks, None))
    try:
        return await asyncio.shield(reading)
    finally:
        # Wait even if cancelled, so that the file is not closed while the thread is reading it.
        await asyncio.wait([reading])
