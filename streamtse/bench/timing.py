"""Times an extractor from samples in to samples out, with its ring full."""

import time
from collections import Counter
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from streamtse.calibration.voices import synthetic_case
from streamtse.chunking import Chunking
from streamtse.runtime.backends.base import Backend, Workspace
from streamtse.runtime.backends.observed import ObservedBackend
from streamtse.runtime.extractor import Extractor

ENROLMENTS = 3
STAGE_CHUNKS = 10
DISTINCT_CHUNKS = 64


@dataclass(frozen=True)
class Timing:
    backend: str
    rtf: float
    p50_ms: float
    p99_ms: float
    max_ms: float
    enrolment_ms: float
    stages_ms: dict[str, float]  # for each chunk, from a separate pass


def time_backend(backend: Backend, chunks: int) -> Timing:
    chunking = Chunking(backend.manifest.chunk_ms, backend.manifest.context_seconds)
    mixture, reference = synthetic_case(DISTINCT_CHUNKS * chunking.samples, seed=1)
    packets = mixture.reshape(DISTINCT_CHUNKS, -1)
    stages: Counter[str] = Counter()

    def time_stage(graph: str, workspace: Workspace) -> None:
        began = time.perf_counter_ns()
        workspace.run([graph])
        stages[graph] += time.perf_counter_ns() - began

    observed = ObservedBackend(backend)
    extractor, enrolments = Extractor.from_backend(observed), []
    for _ in range(ENROLMENTS):
        began = time.perf_counter()
        voice = extractor.enroll(reference)
        enrolments.append(time.perf_counter() - began)
    seconds = []
    filling = chunking.blocks + 1
    with extractor.open(voice) as stream:
        total = filling + chunks + STAGE_CHUNKS
        for index in tqdm(range(total), "Timing", unit="chunk", disable=None, leave=False):
            if index == filling + chunks:
                observed.observer = time_stage
            began = time.perf_counter()
            stream.push(packets[index % DISTINCT_CHUNKS])
            seconds.append(time.perf_counter() - began)
    ms = 1000 * np.array(seconds[filling : filling + chunks])
    return Timing(
        backend=backend.description,
        rtf=float(ms.mean() / chunking.chunk_ms),
        p50_ms=float(np.median(ms)),
        p99_ms=float(np.percentile(ms, 99)),
        max_ms=float(ms.max()),
        enrolment_ms=1000 * float(np.median(enrolments)),
        stages_ms={graph: ns / 1e6 / STAGE_CHUNKS for graph, ns in stages.items()},
    )
