"""Builds TensorRT engines from a bundle's ONNX graphs, with the same code for every version."""

import hashlib
import importlib.util
import shutil
from pathlib import Path
from typing import Any

from tqdm import tqdm

from streamtse.cache import writable_cache
from streamtse.errors import BackendError
from streamtse.export.target import IN_PLACE_OPSET, local_device
from streamtse.extras import install_command
from streamtse.io.files import staged
from streamtse.isolation import isolated
from streamtse.runtime.backends.cuda.installs import (
    RTX_ARCHITECTURES,
    VOLTA,
    extra_for,
    install_for,
)
from streamtse.runtime.backends.cuda.tensorrt_library import RTX, STANDARD, import_tensorrt
from streamtse.runtime.manifest import WEIGHTS, EngineBuild, Manifest

MAX_CACHE_BYTES = 2e9
FIRST_WITH_TENSOR_SCATTER = (10, 15)
LAST_WITH_VOLTA = (10, 4)


def choose_library(gpu: str, opset: int) -> str:
    """Return the TensorRT package that can build for `gpu`, or raise and say what to install.

    Standard TensorRT builds only on the card itself. TensorRT-RTX needs no card.
    """
    device = local_device()
    card = device if device and device.architecture == gpu else None
    if card and importlib.util.find_spec(STANDARD):
        version = tuple(map(int, import_tensorrt(STANDARD, card).__version__.split(".")[:2]))
        if gpu == VOLTA and version > LAST_WITH_VOLTA:
            raise BackendError(
                f"TensorRT after 10.4 does not run on {card.name}. Uninstall it; then, with "
                f"Python 3.12, run: {install_for(card)}"
            )
        if opset < IN_PLACE_OPSET or version >= FIRST_WITH_TENSOR_SCATTER:
            return STANDARD
        if not importlib.util.find_spec(RTX):
            raise BackendError(
                "TensorRT before 10.15 needs opset-20 graphs. Upgrade it, or export with "
                f"--backend onnx --gpu {gpu} and then run `streamtse build-engines`."
            )
    if gpu == VOLTA:
        raise BackendError(
            f"Engines for sm70 are built on the V100 itself, after {install_command('v100')}. From "
            "elsewhere, export with --backend onnx --gpu sm70, then run "
            "`streamtse build-engines` there."
        )
    # TensorRT-RTX would build for an unsupported local card, and then refuse to load the result.
    if gpu not in RTX_ARCHITECTURES:
        cure = install_for(card) if card else install_command(extra_for(gpu))
        raise BackendError(
            f"TensorRT-RTX does not run on {gpu} cards. Use --backend torch, or export on the card "
            f"itself after: {cure}"
        )
    import_tensorrt(RTX, card)
    return RTX


def build_engines(folder: Path, manifest: Manifest, gpu: str) -> EngineBuild:
    """Write an engine `NAME.plan` beside each `NAME.onnx`, and its build log to the cache."""
    device = local_device()
    card = device.name if device and device.architecture == gpu else None
    # In a subprocess, because the builder can crash, and does not release its memory.
    return isolated(
        "building engines",
        _build_all,
        folder,
        manifest,
        choose_library(gpu, manifest.opset),
        gpu,
        card,
    )


def cache_entry(manifest: Manifest, graph: str, build: EngineBuild, card: str | None) -> Path:
    """Return the path at which an engine is cached. Its log is beside it, ending in .log."""
    key = str([build, card, manifest.sizes, *map(manifest.files.get, (WEIGHTS, f"{graph}.onnx"))])
    digest = hashlib.sha256(key.encode() + Path(__file__).read_bytes()).hexdigest()
    return writable_cache() / "engines" / f"{graph}-{digest[:24]}.plan"


def _build_all(
    folder: Path, manifest: Manifest, library: str, gpu: str, card: str | None
) -> EngineBuild:
    trt = import_tensorrt(library)
    build = EngineBuild(library, trt.__version__, gpu)

    class Log(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.lines: list[str] = []
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            self.lines.append(message)
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors.append(" ".join(message.split()))

    log = Log()
    for graph in tqdm(manifest.graphs, "Building", unit="engine", disable=None):
        entry = cache_entry(manifest, graph, build, card)
        if not entry.exists():
            log.lines, log.errors = [], []
            shapes = _shape_ranges(manifest, graph)
            plan = _build(trt, log, folder / f"{graph}.onnx", shapes, build)
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.with_suffix(".log").write_text("\n".join(log.lines), encoding="utf-8")
            if plan is None:
                raise BackendError(
                    f"{build} cannot build {graph} ({' '.join(log.errors[-1:])}). "
                    f"See {entry.with_suffix('.log')}, or try --backend onnx."
                )
            with staged(entry) as draft:
                draft.write_bytes(plan)
        entry.touch()
        shutil.copyfile(entry, folder / f"{graph}.plan")
    _trim(entry.parent)
    return build


def _shape_ranges(manifest: Manifest, graph: str) -> dict[str, list[list[int]]]:
    """Return the minimum, typical and maximum shape of each input with a dynamic axis."""
    return {
        name: [manifest.tensors[name].shape_at(manifest.sizes_at(bound)) for bound in range(3)]
        for name in manifest.graphs[graph].inputs
        if manifest.tensors[name].dynamic_axis
    }


def _build(
    trt: Any, log: Any, graph: Path, shapes: dict[str, list[list[int]]], build: EngineBuild
) -> Any:
    builder = trt.Builder(log)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse_from_file(str(graph)):
        return None
    for layer in network:
        if layer.type.name == "ATTENTION_INPUT":
            # Let TensorRT decompose an attention that no fused kernel fits, or its build fails.
            layer.__class__ = trt.IAttentionInputLayer
            layer.attention.decomposable = True
    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.clear_flag(trt.BuilderFlag.TF32)  # layers that stay FP32 need its full precision
    if shapes:
        profile = builder.create_optimization_profile()
        for name, bounds in shapes.items():
            profile.set_shape(name, *bounds)
        config.add_optimization_profile(profile)
    if build.library == RTX:
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or it cannot be captured
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, build.gpu.upper()), 0)
    return builder.build_serialized_network(network, config)


def _trim(cache: Path) -> None:
    """Drop the least recently used engines, and kernels that TensorRT-RTX compiled for them."""
    total = 0
    files = [*cache.glob("*.plan"), *cache.glob("*.kernels")]
    for plan in sorted(files, key=lambda path: -path.stat().st_mtime):
        total += plan.stat().st_size
        if total > MAX_CACHE_BYTES:
            plan.unlink(missing_ok=True)
            plan.with_suffix(".log").unlink(missing_ok=True)
