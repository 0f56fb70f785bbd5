"""Times an extractor from samples in to samples out, with its ring full."""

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
from streamtse.runtime.backends.observed import ObservedBackend
from streamtse.runtime.extractor import Extractor
from streamtse.runtime.voice import KEPT_SECONDS, Voice

ENROLMENTS = 3
STAGE_CHUNKS = 10
DISTINCT_CHUNKS = 64
OFFLINE_MS = 5_000


@dataclass(frozen=True)
class Timing:
    backend: str
    rtf: float
    p50_ms: float
    p99_ms: float
    max_ms: float
    missed_deadlines: int  # chunks that were not done when the next one was due
    enrolment_ms: float
    stages_ms: dict[str, float]  # for each chunk, from a separate pass


def time_backend(backend: Backend, chunks: int, paced: bool = False) -> Timing:
    """`paced` hands each chunk over when it would arrive live, and counts time from then.

    Offline, a chunk is a whole recording, and its time includes enrolment.
    """
    manifest = backend.manifest
    chunk_ms = manifest.chunk_ms or OFFLINE_MS
    mixture, reference = synthetic_case(DISTINCT_CHUNKS * chunk_ms * SAMPLE_RATE // 1000, seed=1)
    reference = np.resize(reference, KEPT_SECONDS * SAMPLE_RATE)
    packet = itertools.cycle(mixture.reshape(DISTINCT_CHUNKS, -1))
    stages: Counter[str] = Counter()

    def time_stage(graph: str, workspace: Workspace, run: Callable[[], None]) -> None:
        began = time.perf_counter_ns()
        run()
        stages[graph] += time.perf_counter_ns() - began

    observed = ObservedBackend(backend)
    extractor, enrolments, seconds = Extractor.from_backend(observed), [], []
    for _ in range(ENROLMENTS):
        began = time.perf_counter()
        voice = extractor.enroll(reference)
        enrolments.append(time.perf_counter() - began)
    if manifest.chunk_ms:
        push, warm_up, staged = (
            extractor.open(voice).push,
            manifest.chunking.blocks + 1,
            STAGE_CHUNKS,
        )
    else:
        push, warm_up, staged = (lambda x: extractor.extract(x, Voice(reference))), 1, 1  # type: ignore[assignment]
    for _ in range(warm_up):
        push(next(packet))
    start = time.perf_counter()
    for index in tqdm(range(1, chunks + 1), "Timing", unit="chunk", disable=None, leave=False):
        began = start + index * chunk_ms / 1000 if paced else time.perf_counter()
        if paced:
            time.sleep(max(began - time.perf_counter(), 0))
        push(next(packet))
        seconds.append(time.perf_counter() - began)
    observed.observer = time_stage
    for _ in range(staged):
        push(next(packet))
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
