"""The real-time-factor benchmark: a bundle beside its PyTorch baseline, in one run."""

import dataclasses
import platform
import resource
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cpuinfo
from tabulate import tabulate

from streamtse.bench.timing import Timing, time_backend
from streamtse.runtime.backends.choice import load_backend, thread_count
from streamtse.runtime.manifest import Manifest


@dataclass(frozen=True)
class Benchmark:
    model: str
    precision: str
    chunk_ms: int
    context_seconds: float
    chunks: int
    hardware: str
    peak_memory_mb: float
    runtime: Timing
    baselines: dict[str, Timing]

    def speedups(self) -> dict[str, float]:
        return {name: timing.rtf / self.runtime.rtf for name, timing in self.baselines.items()}

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"speedups": self.speedups()}

    def text(self) -> str:
        timings = {"streamtse": self.runtime} | self.baselines
        columns = [
            {
                "RTF": f"{timing.rtf:.4f}",
                "chunk p50, ms": f"{timing.p50_ms:.2f}",
                "chunk p99, ms": f"{timing.p99_ms:.2f}",
                "chunk max, ms": f"{timing.max_ms:.2f}",
                **{f"{stage}, ms": f"{ms:.2f}" for stage, ms in timing.stages_ms.items()},
                "enrolment, ms": f"{timing.enrolment_ms:.1f}",
            }
            for timing in timings.values()
        ]
        rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
        align = ["left"] + ["right"] * len(timings)
        return "\n".join([
            f"Model: {self.model}, {self.precision}, {self.chunk_ms} ms chunks, "
            f"{self.context_seconds:g} s context; {self.chunks} chunks timed with the ring full",
            f"Hardware: {self.hardware}",
            *(f"{name}: {timing.backend}" for name, timing in timings.items()),
            "",
            tabulate(rows, ["", *timings], disable_numparse=True, colalign=align),
            "",
            f"Peak host memory of streamtse: {self.peak_memory_mb:.0f} MB",
            *(f"{ratio:.2f}x {name}" for name, ratio in self.speedups().items()),
        ])  # fmt: skip


def benchmark(
    bundle: Path, chunks: int, threads: int | None, baseline: bool, model: str | None
) -> Benchmark:
    backend = load_backend(bundle, "auto", threads)
    manifest = backend.manifest
    runtime = time_backend(backend, chunks)
    # Read before PyTorch is imported, so that it is the runtime's own.
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_bytes *= 1 if sys.platform == "darwin" else 1024
    del backend
    return Benchmark(
        model=manifest.model,
        precision=manifest.precision,
        chunk_ms=manifest.chunk_ms,
        context_seconds=manifest.context_seconds,
        chunks=chunks,
        hardware=_processor(),
        peak_memory_mb=peak_bytes / 1e6,
        runtime=runtime,
        baselines=_baselines(manifest, chunks, threads, model) if baseline else {},
    )


def _baselines(
    manifest: Manifest, chunks: int, threads: int | None, model: str | None
) -> dict[str, Timing]:
    import torch

    from streamtse.bench.torch_backend import TorchBackend
    from streamtse.chunking import Chunking
    from streamtse.export.source import source_model
    from streamtse.model.steps import Steps

    torch.set_num_threads(thread_count(threads))
    chunking = Chunking(manifest.chunk_ms, manifest.context_seconds)
    steps = Steps(source_model(manifest, model), chunking)
    return {"PyTorch eager": time_backend(TorchBackend(steps), chunks)}


def _processor() -> str:
    info = cpuinfo.get_cpu_info()
    flags = [flag for flag in info.get("flags", []) if flag == "avx2" or "vnni" in flag]
    return ", ".join([info.get("brand_raw", platform.machine()), f"{info['count']} CPUs", *flags])
