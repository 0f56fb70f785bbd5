"""Times an extractor from samples in to samples out, once its KV caches are full."""

import itertools
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from streamtse.calibration.voices import synthetic_case
from streamtse.chunking import SAMPLE_RATE
from streamtse.runtime.backends.base import Backend, Workspace
from streamtse.runtime.backends.observed import ObservedBackend, Observer
from streamtse.runtime.extractor import Extractor
from streamtse.runtime.voice import KEPT_SECONDS, Voice

ENROLMENTS = 3
STAGE_CHUNKS = 10
DISTINCT_CHUNKS = 64
OFFLINE_MS = 5_000


@dataclass(frozen=True)
class Timing:
    """One backend's real-time factor and chunk latencies."""

    backend: str
    rtf: float
    p50_ms: float
    p99_ms: float
    max_ms: float
    missed_deadlines: int  # chunks that were not done when the next one was due
    enrolment_ms: float
    stages_ms: dict[str, float]  # each stage's time per chunk, measured in a separate pass


@dataclass(frozen=True)
class Method:
    """How to run a benchmark: its length, pacing, threads and baselines."""

    chunks: int | None
    paced: bool
    threads: int | None
    baseline: bool
    all_baselines: bool = False

    def count(self, offline: bool) -> int:
        """Return the number of chunks, or of offline recordings, to time."""
        return self.chunks or (5 if offline else 100)

    def time(self, backend: Backend) -> Timing:
        """Time one backend with these settings."""
        return time_backend(backend, self.count(not backend.manifest.chunk_ms), self.paced)


class Feed:
    """Feeds a synthetic mixture to a backend, one chunk at a time, after filling its context.

    For an offline model, each "chunk" is a whole recording and includes its own enrolment.
    """

    def __init__(self, backend: Backend, warm_offline: bool = True) -> None:
        manifest, self.backend = backend.manifest, ObservedBackend(backend)
        self.chunk_ms = manifest.chunk_ms or OFFLINE_MS
        samples = DISTINCT_CHUNKS * self.chunk_ms * SAMPLE_RATE // 1000
        mixture, reference = synthetic_case(samples, seed=1)
        self._reference = np.resize(reference, KEPT_SECONDS * SAMPLE_RATE)
        self._chunks = itertools.cycle(mixture.reshape(DISTINCT_CHUNKS, -1))
        self._extractor = Extractor.from_backend(self.backend)
        self._stream = self._extractor.open(self.enroll()) if manifest.chunk_ms else None
        offline_warm_ups = 1 if warm_offline else 0
        for _ in range(manifest.chunking.blocks + 1 if manifest.chunk_ms else offline_warm_ups):
            self.push()

    def enroll(self) -> Voice:
        """Enrol the synthetic reference."""
        return self._extractor.enroll(self._reference)

    def push(self) -> None:
        """Process the next chunk."""
        if self._stream:
            self._stream.push(next(self._chunks))
        else:
            self._extractor.extract(next(self._chunks), Voice(self._reference))


def observe_one_chunk(backend: Backend, observer: Observer) -> None:
    """Process one chunk with a full context, and pass each run of a graph to `observer`."""
    feed = Feed(backend, warm_offline=False)
    feed.backend.observer = observer
    feed.push()


def time_backend(backend: Backend, chunks: int, paced: bool = False) -> Timing:
    """Time `chunks` chunks, then the separate stages, and also enrolment.

    With `paced`, each chunk is submitted when it would arrive live. Its latency counts from that
    moment, so it includes any wait behind a late chunk.
    """
    stages: Counter[str] = Counter()

    def time_stage(graph: str, workspace: Workspace, run: Callable[[], None]) -> None:
        began = time.perf_counter_ns()
        run()
        stages[graph] += time.perf_counter_ns() - began

    feed, enrolments, seconds = Feed(backend), [], []
    chunk_ms, staged = feed.chunk_ms, STAGE_CHUNKS if backend.manifest.chunk_ms else 1
    for _ in range(ENROLMENTS):
        began = time.perf_counter()
        feed.enroll()
        enrolments.append(time.perf_counter() - began)
    start = time.perf_counter()
    for index in tqdm(range(1, chunks + 1), "Timing", unit="chunk", disable=None, leave=False):
        began = start + index * chunk_ms / 1000 if paced else time.perf_counter()
        if paced:
            time.sleep(max(began - time.perf_counter(), 0))
        feed.push()
        seconds.append(time.perf_counter() - began)
    feed.backend.observer = time_stage
    if backend.replays:  # a backend may capture each graph when it first runs alone
        feed.push()
        stages.clear()
    for _ in range(staged):
        feed.push()
    ms = 1000 * np.array(seconds)
    return Timing(
        backend=backend.description,
        rtf=float(ms.mean() / chunk_ms),
        p50_ms=float(np.median(ms)),
        p99_ms=float(np.percentile(ms, 99)),
        max_ms=float(ms.max()),
        missed_deadlines=int((ms > chunk_ms).sum()),
        enrolment_ms=1000 * float(np.median(enrolments)),
        stages_ms={graph: ns / 1e6 / staged for graph, ns in stages.items()},
    )
