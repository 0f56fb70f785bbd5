"""Times a model through every interface: the API, the command line and the server."""

import asyncio
import dataclasses
import itertools
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import soundfile
import soxr

from streamtse.audio import read_model_rate
from streamtse.bench.capacity import callers_voice, through_server
from streamtse.bench.timing import OFFLINE_MS, time_backend
from streamtse.chunking import SAMPLE_RATE
from streamtse.errors import BackendError
from streamtse.runtime.audio.packets import Packets
from streamtse.runtime.audio.samples import Samples
from streamtse.runtime.extractor import Extractor
from streamtse.runtime.stream import Stream
from streamtse.runtime.voice import Voice
from streamtse.starter import DEMO_RECORDINGS

REFERENCE = DEMO_RECORDINGS / "woman-reference.ogg"
COMMAND = (sys.executable, "-m", "streamtse")
STUDIO_RATE, PACKET_FRAMES = 48_000, 480
STARTS, POLL_SECONDS = 5, 0.05
ONE_STREAM = """
import sys, time
began = time.perf_counter()
from streamtse import Extractor, Voice
extractor = Extractor(sys.argv[1], sys.argv[2], int(sys.argv[3]))
voice = extractor.enroll(Voice.load(sys.argv[4]).samples)
print(time.perf_counter() - began)
extractor.extract(voice.samples.repeat(int(sys.argv[5])), voice)
"""
Figures = Iterator[tuple[str, float]]


@dataclasses.dataclass(frozen=True)
class Run:
    """A finished process's wall time, peak memory and standard output."""

    seconds: float
    peak_mb: float
    output: str


def run_process(*command: Any) -> Run:
    """Run a command to its end, and measure its time and peak memory.

    Memory is polled, because the peak that the system reports for a child includes its parent's.
    """
    began, peak = time.perf_counter(), 0
    with psutil.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        while True:
            try:
                output = process.communicate(timeout=POLL_SECONDS)[0]
                break
            except subprocess.TimeoutExpired:
                with suppress(psutil.NoSuchProcess):  # The child may have just exited.
                    peak = max(peak, process.memory_info().rss)
    if process.returncode:
        raise BackendError("A command that was being timed failed. Its own error is above.")
    return Run(time.perf_counter() - began, peak / 1e6, output)


def start_up() -> Figures:
    """Yield the best of several times for `import streamtse` and for `streamtse --help`."""
    commands = {"import streamtse": ("-c", "import streamtse"), "--help": (*COMMAND[1:], "--help")}
    for name, arguments in commands.items():
        yield (
            f"{name}, s",
            min(run_process(sys.executable, *arguments).seconds for _ in range(STARTS)),
        )


@dataclasses.dataclass(frozen=True)
class Width:
    """The `bench-width` cases for one model. `folder` holds their bundles and audio files."""

    model: str
    offline: bool
    folder: Path
    device: str
    threads: int
    count: int  # chunks in each short case
    minutes: float  # the long stream's length; the long file is twice as long

    def figures(self) -> Figures:
        """Export the model, run each case, and yield each measurement with its label."""
        bundle = self.folder / "bundle"
        yield "export-engines, s", self._export(bundle, None if self.offline else 560).seconds
        extractor = Extractor(bundle, self.device, self.threads)
        voice, manifest = Voice.load(REFERENCE), extractor.backend.manifest
        # The input must be long enough to fill the KV caches, or one offline segment.
        context_samples = (
            manifest.offline.segment_samples if self.offline else manifest.cut.context_samples
        )
        options = (
            bundle,
            self.device,
            self.threads,
            REFERENCE,
            context_samples // len(voice.samples) + 1,
        )
        alone = run_process(sys.executable, "-c", ONE_STREAM, *options)
        yield "Load and enrol, s", float(alone.output)
        yield "Memory with one stream, MB", alone.peak_mb
        yield from self._files(bundle, 2 * context_samples)
        if self.offline:
            yield f"API, {OFFLINE_MS} ms recordings: RTF", time_backend(extractor.backend, 2).rtf
            return
        yield from self._pacing(extractor)
        yield from self._long_stream(extractor, voice)
        yield from self._formats(extractor, voice)
        yield from self._server(bundle, extractor)
        if manifest.config["family"] == "startse":
            self._export(bundle := self.folder / "short", 80)
            backend = Extractor(bundle, self.device, self.threads).backend
            short = time_backend(backend, 7 * self.count, paced=True)
            yield "80 ms chunks, paced: RTF", short.rtf
            yield "80 ms chunks, paced: missed deadlines", short.missed_deadlines

    def _export(self, bundle: Path, chunk_ms: int | None) -> Run:
        chunking = ("--chunk", chunk_ms) if chunk_ms else ("--offline",)
        where = ("--gpu", "none") if self.device == "cpu" else ()
        return run_process(
            *COMMAND, "export-engines", "--model", self.model, *chunking, *where, "-o", bundle
        )

    def _options(self, bundle: Path) -> tuple[Any, ...]:
        return "--bundle", bundle, "--device", self.device, "--threads", self.threads

    def _files(self, bundle: Path, short_samples: int) -> Figures:
        runs, long = list[Run](), max(round(2 * self.minutes * 60 * SAMPLE_RATE), short_samples)
        for samples in (short_samples, long):
            with soundfile.SoundFile(self.folder / "in.wav", "w", SAMPLE_RATE, 1) as file:
                for block in itertools.islice(_speech(SAMPLE_RATE), -(-samples // SAMPLE_RATE)):
                    file.write(block)
            files = file.name, "--reference", REFERENCE, "-o", self.folder / f"{len(runs)}.wav"
            runs.append(run_process(*COMMAND, "extract", *files, *self._options(bundle)))
        yield "Long file, by command: RTF", runs[1].seconds * SAMPLE_RATE / file.frames
        yield "Long file: memory over a short one's", runs[1].peak_mb / runs[0].peak_mb

    def _pacing(self, extractor: Extractor) -> Figures:
        busy, paced = (time_backend(extractor.backend, self.count, x) for x in (False, True))
        yield "API: RTF", busy.rtf
        yield "Paced p99 over back-to-back median", paced.p99_ms / busy.p50_ms

    def _long_stream(self, extractor: Extractor, voice: Voice) -> Figures:
        chunking, process = extractor.backend.manifest.chunking, psutil.Process()
        chunks, ends = _speech(chunking.samples), []
        between = round(self.minutes * 60_000 / chunking.chunk_ms) - 2 * self.count
        with extractor.open(voice) as stream:
            for skipped in (chunking.blocks + 1, max(between, 0)):
                for chunk in itertools.islice(chunks, skipped):
                    stream.push(chunk)
                times = [_seconds(stream, [x]) for x in itertools.islice(chunks, self.count)]
                ends.append(np.array([np.median(times), process.memory_info().rss]))
        for name, ratio in zip(("chunk time", "memory"), ends[1] / ends[0], strict=True):
            yield f"Long stream: {name} over the first full ring's", ratio

    def _formats(self, extractor: Extractor, voice: Voice) -> Figures:
        """Compare two input formats on alternate chunks, so that load affects both equally."""
        chunking, times = extractor.backend.manifest.chunking, []
        with extractor.open(voice) as plain, extractor.open(voice, STUDIO_RATE) as studio:
            for chunk in itertools.islice(_speech(chunking.samples), chunking.blocks + self.count):
                stereo = soxr.resample(chunk, SAMPLE_RATE, STUDIO_RATE)[:, None].repeat(2, 1)
                packets = list(stereo.reshape(-1, PACKET_FRAMES, 2))
                times.append([_seconds(studio, packets), _seconds(plain, [chunk])])
        studio_seconds, plain_seconds = np.median(times[chunking.blocks :], 0)
        yield (
            "48 kHz stereo in 10 ms packets: time over 16 kHz whole",
            studio_seconds / plain_seconds,
        )

    def _server(self, bundle: Path, extractor: Extractor) -> Figures:
        from streamtse.serve.settings import TOKEN_VARIABLE

        chunking, times = extractor.backend.manifest.chunking, []
        chunks = itertools.islice(_speech(chunking.samples), chunking.blocks + self.count)
        token, voice = secrets.token_hex(), callers_voice()

        async def call(connect: Callable[[], Any]) -> None:
            async with connect() as push:
                with extractor.open(voice) as stream:
                    for packet in map(Packets(as_bytes=True).write, chunks):
                        began = time.perf_counter()
                        await push(packet, True)
                        times.append(time.perf_counter() - began - _seconds(stream, [packet]))

        command = list(map(str, [*COMMAND, "serve", "--port", 0, *self._options(bundle)]))
        environment = os.environ | {TOKEN_VARIABLE: token}
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=environment
        ) as server:
            try:
                urls = (x.split()[-1] for x in server.stdout or () if x.startswith("Serving on"))
                asyncio.run(call(through_server(next(urls, ""), token).connect))
            finally:
                server.terminate()
        yield "Server: ms more than the API", 1000 * float(np.median(times[chunking.blocks :]))


def _speech(samples: int) -> Iterator[Samples]:
    """Yield endless blocks of the demo's two voices, mixed.

    The two recordings loop at different lengths, so no block is repeated.
    """
    voices = [read_model_rate(DEMO_RECORDINGS / f"{name}.ogg") for name in ("woman", "man")]
    for start in itertools.count(0, samples):
        positions = np.arange(start, start + samples)
        yield (voices[0][positions % len(voices[0])] + voices[1][positions % len(voices[1])]) / 2


def _seconds(stream: Stream, packets: list[Any]) -> float:
    began = time.perf_counter()
    for packet in packets:
        stream.push(packet)
    return time.perf_counter() - began
