"""Finds how many live streams an extractor, or a server, can hold with no missed deadline."""

import asyncio
import json
import os
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

from streamtse.calibration.voices import synthetic_case
from streamtse.chunking import GRID_MS, GRID_SAMPLES, SAMPLE_RATE
from streamtse.errors import CapacityError, SettingError
from streamtse.runtime.audio.packets import Packets
from streamtse.runtime.extractor import Extractor
from streamtse.runtime.voice import Voice

TRIAL_SECONDS = 8
PRECISION = 0.1  # The search stops once it is within this fraction of the answer.
# push(packet, ends_chunk) sends a packet. If it ends a chunk, push also waits for the output.
Push = Callable[[bytes, bool], Awaitable[Any]]
Connect = Callable[[], AbstractAsyncContextManager[Push]]


class Trial(NamedTuple):
    """The chunk latencies that were measured with one number of concurrent streams."""

    streams: int
    chunks: int
    missed_deadlines: int
    p50_ms: float
    p99_ms: float


class Target(NamedTuple):
    """The system under load: how to open a stream to it, its chunk size and its stream limit."""

    connect: Connect
    chunk_ms: int
    max_streams: int


def callers_voice() -> Voice:
    """Return the synthetic voice that every simulated caller enrols."""
    return Voice(synthetic_case(SAMPLE_RATE)[1])


def in_process(extractor: Extractor) -> Target:
    """Return a target that calls an extractor in this process, through the asyncio API."""
    voice = callers_voice()

    @asynccontextmanager
    async def connect() -> AsyncIterator[Push]:
        async with await extractor.open_async(voice) as live:
            yield lambda packet, ends_chunk: live.push(packet)

    return Target(connect, extractor.backend.manifest.chunking.chunk_ms, extractor.max_streams)


def through_server(url: str, token: str | None = None) -> Target:
    """Return a target that connects to a running `streamtse serve` over WebSockets."""
    import websockets

    from streamtse.serve.settings import TOKEN_VARIABLE

    with tempfile.TemporaryDirectory() as folder:
        callers_voice().save(path := Path(folder) / "voice")
        voice, ready = path.read_bytes(), {}

    @asynccontextmanager
    async def connect() -> AsyncIterator[Push]:
        address = url.rstrip("/").replace("http", "ws", 1) + "/v1/stream"
        async with websockets.connect(address, compression=None, proxy=None) as socket:
            await socket.send(json.dumps({"token": token or os.environ.get(TOKEN_VARIABLE)}))
            await socket.send(voice)
            ready.update(reply := json.loads(await socket.recv()))
            if reply["type"] == "error":
                raise CapacityError(f"The server refused a stream: {reply['message']}")

            async def push(packet: bytes, ends_chunk: bool) -> None:
                await socket.send(packet)
                while ends_chunk and not isinstance(await socket.recv(), bytes):
                    pass

            yield push

    async def greet() -> None:
        async with connect():
            pass

    try:
        asyncio.run(greet())
    except (OSError, websockets.WebSocketException) as error:
        raise SettingError(
            f"Cannot use {url} ({error}). Give `streamtse serve`'s address."
        ) from error
    return Target(connect, ready["chunk_ms"], ready["max_streams"])


async def _trial(target: Target, streams: int, chunks: int) -> Trial:
    """Measure latency while `streams` callers send 80 ms packets at real time.

    Each caller starts at a random offset, because real callers' chunks do not line up.
    """
    per_chunk, seconds = target.chunk_ms // GRID_MS, target.chunk_ms / 1000
    audio = synthetic_case((chunks + 1) * per_chunk * GRID_SAMPLES, seed=2)[0].reshape(
        -1, GRID_SAMPLES
    )
    packets = list(map(Packets(as_bytes=True).write, audio))
    delays: list[float] = []

    async def call(push: Push, start: float) -> None:
        for count, packet in enumerate(packets[per_chunk:], 1):
            due = start + count * GRID_MS / 1000
            await asyncio.sleep(due - time.perf_counter())
            await push(packet, count % per_chunk == 0)
            if count % per_chunk == 0:
                delays.append(time.perf_counter() - due)
                if delays[-1] > seconds:
                    return

    async with AsyncExitStack() as opened:
        pushes = [await opened.enter_async_context(target.connect()) for _ in range(streams)]
        # The first chunk sets a stream up. It is not timed, as real callers do not join at once.
        await asyncio.gather(*(push(b"".join(packets[:per_chunk]), True) for push in pushes))
        starts = time.perf_counter() + seconds * np.random.default_rng(0).random(streams)
        await asyncio.gather(*map(call, pushes, starts))
    ms = 1000 * np.array(delays)
    missed = int((ms > target.chunk_ms).sum())
    return Trial(streams, len(ms), missed, float(np.median(ms)), float(np.percentile(ms, 99)))


def find_capacity(target: Target, chunks: int | None, say: Callable[[str], None]) -> dict[str, Any]:
    """Search for the most streams that miss no deadline, and return the results for JSON.

    The stream count is multiplied by four until a trial fails, and is then bisected. Each stream
    sends `chunks` chunks in a trial. `say` receives the progress and the final table.
    """
    chunks = chunks or max(TRIAL_SECONDS * 1000 // target.chunk_ms, 4)
    held, failed, trials = 0, target.max_streams + 1, list[Trial]()
    while failed - held > max(1, PRECISION * held):
        streams = (
            min(max(4 * held, 1), target.max_streams)
            if failed > target.max_streams
            else (held + failed) // 2
        )
        trials.append(trial := asyncio.run(_trial(target, streams, chunks)))
        say(f"{streams} streams: {'late' if trial.missed_deadlines else 'on time'}")
        held, failed = (held, streams) if trial.missed_deadlines else (streams, failed)
    headers = ["Streams", "Chunks", "Missed", "Delay p50, ms", "Delay p99, ms"]
    say(tabulate(sorted(trials), headers, floatfmt=".1f"))
    at_limit = ", which is all that max_streams allows" if held == target.max_streams else ""
    say(f"Streams held: {held}{at_limit}")
    return {"streams": held, "chunk_ms": target.chunk_ms, "trials": [x._asdict() for x in trials]}
