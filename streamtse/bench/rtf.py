"""Measures the real-time factor (RTF) of a bundle and of its PyTorch baselines, in one run."""

import dataclasses
import platform
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cpuinfo
from tabulate import tabulate

from streamtse.bench.timing import OFFLINE_MS, Method, Timing
from streamtse.errors import BackendError
from streamtse.export.availability import problem_with
from streamtse.isolation import isolated
from streamtse.runtime.backends.base import Backend
from streamtse.runtime.backends.cuda.device import Device
from streamtse.runtime.backends.registry import load_backend
from streamtse.runtime.manifest import Manifest

if TYPE_CHECKING:
    from streamtse.bench.roofline import Roofline


@dataclass(frozen=True)
class Benchmark:
    """The results of one `bench-rtf` run, with the model and hardware that they are for."""

    model: str
    precision: str
    chunk_ms: int | None
    context_seconds: float
    chunks: int
    paced: bool
    hardware: str
    peak_memory_mb: float | None
    runtime: Timing
    baselines: dict[str, Timing]
    roofline: "Roofline | None" = None
    stream_gpu_mb: float | None = None  # the buffers of one stream, on a GPU

    def speedups(self) -> dict[str, float]:
        """Return how many times faster than each baseline the runtime is."""
        return {name: timing.rtf / self.runtime.rtf for name, timing in self.baselines.items()}

    def as_json(self) -> dict[str, Any]:
        """Return the results in the form that `bench-rtf --json` saves."""
        fields = dataclasses.asdict(self)
        fields["floors"] = fields.pop("roofline")  # Saved results have always used this key.
        return fields | {"speedups": self.speedups()}

    def text(self) -> str:
        """Format the results as the report that `bench-rtf` prints."""
        timings = {"streamtse": self.runtime} | self.baselines
        columns = [
            {
                "RTF": f"{timing.rtf:.4f}",
                "chunk p50, ms": f"{timing.p50_ms:.2f}",
                "chunk p99, ms": f"{timing.p99_ms:.2f}",
                "chunk max, ms": f"{timing.max_ms:.2f}",
                "missed deadlines": str(timing.missed_deadlines),
                **{f"{stage}, ms": f"{ms:.2f}" for stage, ms in timing.stages_ms.items()},
                "enrolment, ms": f"{timing.enrolment_ms:.1f}",
            }
            for timing in timings.values()
        ]
        headers, notes = ["", *timings], []
        if roofline := self.roofline:
            best_times = {f"{stage}, ms": f"{ms:.2f}" for stage, ms in roofline.ms.items()}
            columns.insert(1, best_times | {"RTF": f"{roofline.rtf:.4f}"})
            headers.insert(2, "roofline")
            notes.append(
                f"The roofline assumes {roofline.gigabytes_per_second:.0f} GB/s and "
                f"{roofline.gigamacs_per_second:.0f} G multiply-adds/s, PyTorch's best here"
            )
        rows = [[label, *(column.get(label, "") for column in columns)] for label in columns[0]]
        align = ["left"] + ["right"] * len(columns)
        timed = (
            f"{self.chunk_ms} ms chunks, {self.context_seconds:g} s context; {self.chunks} chunks "
            "timed with the context full"
            if self.chunk_ms
            else f"offline; {self.chunks} recordings of {OFFLINE_MS / 1000:g} s timed as chunks, "
            "each with its enrolment"
        )
        if self.paced:
            timed += ", paced at real time"
        if self.peak_memory_mb:
            notes.append(f"Peak host memory: {self.peak_memory_mb:.0f} MB")
        if self.stream_gpu_mb:
            notes.append(f"GPU memory for each stream: {self.stream_gpu_mb:.1f} MB")
        return "\n".join(
            [
                f"Model: {self.model}, {self.precision}, {timed}",
                f"Hardware: {self.hardware}",
                *(f"{name}: {timing.backend}" for name, timing in timings.items()),
                "",
                tabulate(rows, headers, disable_numparse=True, colalign=align),
                "",
                *notes,
                *(f"{ratio:.2f}x {name}" for name, ratio in self.speedups().items()),
            ]
        )


def benchmark(backend: Backend, method: Method, model: str | None = None) -> Benchmark:
    """Time a loaded bundle, and the baselines that `method` asks for.

    `model` names the bundle's checkpoint, if that has moved since the export.
    """
    manifest = backend.manifest
    count = method.count(offline=not manifest.chunk_ms)
    card = getattr(backend, "card", None)
    if card and method.baseline and manifest.backend != "torch":
        # Before the timing, which would be lost. In another process, to keep PyTorch out of this.
        problem = isolated("checking PyTorch", _torch_problem, card.index)
        if problem:
            raise BackendError(
                f"The baseline cannot run, so add --no-baseline or mend this. {problem}"
            )
    runtime = method.time(backend)
    # Read before PyTorch is imported, so that PyTorch's memory is not counted.
    peak_mb = _peak_memory_mb()
    baselines, roofline = {}, None
    if method.baseline:
        from streamtse.bench.baselines import time_baselines
        from streamtse.bench.roofline import stage_roofline
        from streamtse.export.parity.source import source_model

        source = source_model(manifest, model)
        baselines = time_baselines(source, manifest.cut, card, method)
        roofline = None if manifest.gpu else stage_roofline(source, manifest)
    if method.all_baselines and not card:
        baselines["ONNX FP32"] = _time_fp32(model or manifest.model, manifest, method)
    return Benchmark(
        manifest.model,
        manifest.precision,
        manifest.chunk_ms,
        manifest.context_seconds,
        count,
        method.paced,
        _hardware(card),
        peak_mb,
        runtime,
        baselines,
        roofline,
        manifest.stream_bytes / 1e6 if card else None,
    )


def _torch_problem(index: int) -> str | None:
    return problem_with("torch", Device(index))


def _peak_memory_mb() -> float | None:
    """Return this process's peak resident memory, or None on Windows without psutil."""
    with suppress(ImportError):
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
    with suppress(ImportError, AttributeError):
        import psutil

        return psutil.Process().memory_info().peak_wset / 1e6
    return None


def _time_fp32(model: str, like: Manifest, method: Method) -> Timing:
    from streamtse.export.bundle import export_bundle
    from streamtse.export.target import Target

    with tempfile.TemporaryDirectory() as scratch:
        folder, target = Path(scratch, "bundle"), Target(precision="fp32")
        export_bundle(model, folder, like.chunk_ms, target, lambda _: None, like.context_seconds)
        return method.time(load_backend(folder, "cpu", method.threads))


def _hardware(card: Device | None) -> str:
    if card:
        return f"{card.name} ({card.architecture})"
    info = cpuinfo.get_cpu_info()
    flags = [flag for flag in ("avx2", "avx_vnni", "avx512_vnni") if flag in info.get("flags", [])]
    return ", ".join([info.get("brand_raw", platform.machine()), f"{info['count']} CPUs", *flags])
