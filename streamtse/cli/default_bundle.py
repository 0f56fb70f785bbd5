"""The bundles that commands use when given none: shipped, or exported once into a cache."""

import hashlib
import importlib.util
import re
import shutil
from contextlib import suppress
from pathlib import Path

import click
from filelock import FileLock

import streamtse
from streamtse.cache import user_cache, writable_cache
from streamtse.chunking import MAX_CONTEXT_SECONDS, Chunking
from streamtse.errors import BundleError
from streamtse.export.target import Target, choose_target, local_device
from streamtse.io.files import sha256
from streamtse.isolation import isolated
from streamtse.runtime.backends.base import Backend
from streamtse.runtime.backends.cuda.device import Device
from streamtse.runtime.backends.cuda.tensorrt_library import TENSORRT_MODULES
from streamtse.runtime.backends.registry import check_device, load_backend
from streamtse.runtime.starter_bundle import (
    DEFAULT_CHUNK_MS,
    SHIPPED_CHUNKS_MS,
    check_chunk,
    load_starter,
)


def bundle_or_default(
    bundle: Path | None,
    model: str,
    device: str,
    threads: int | None,
    chunk_ms: int | None = DEFAULT_CHUNK_MS,
    max_streams: int | None = None,
    backend: str | None = None,
) -> Backend:
    """Load `bundle` if it is given. Otherwise load the shipped graphs or a cached export.

    The export is made on first use, with the default options of `export-engines`.
    """
    if bundle:
        return load_backend(bundle, device, threads)
    is_shipped = model == "starter" and chunk_ms in SHIPPED_CHUNKS_MS and backend is None
    if is_shipped and _runs_shipped_graphs(device):
        return load_starter(chunk_ms, device, threads, max_streams)
    index = check_device(device)
    gpu = None if device == "auto" else "none" if device == "cpu" else Device(index).architecture
    target = choose_target(backend, gpu, None, max_streams)
    label = sha256(Path(model))[:12] if Path(model).is_file() else re.sub(r"\W", "-", model)
    name = f"{label}-{chunk_ms or 'offline'}x{target.slots}-{target.backend}-{target.gpu or 'cpu'}"
    version = f"{name}-{_fingerprint()}"
    # Try without the lock first, as a container image may hold the bundle in a read-only cache.
    with suppress(BundleError, OSError):
        if cache := user_cache():
            return load_backend(cache / version, device, threads)
    cache = writable_cache()
    folder = cache / version
    with FileLock(cache / f"{name}.lock"):
        try:
            return load_backend(folder, device, threads)
        except BundleError:  # absent, damaged, or built with another TensorRT
            for outdated in cache.glob(f"{name}-*"):
                shutil.rmtree(outdated)
        click.echo(f"Exporting {model} ({target}) to {folder}. This is done once.", err=True)
        # Export in another process, so that this one never holds PyTorch's memory.
        isolated("the export", _export, model, folder, chunk_ms, target)
        return load_backend(folder, device, threads)


def starter_or(
    bundle: Path | None,
    device: str,
    threads: int | None,
    chunk_ms: int | None = None,
    max_streams: int | None = None,
) -> Backend:
    """Load `bundle`, which must have any `chunk_ms` that is given, or else the starter."""
    size = DEFAULT_CHUNK_MS if chunk_ms is None else chunk_ms
    Chunking(size, MAX_CONTEXT_SECONDS)  # refuses a bad size before anything is exported
    backend = bundle_or_default(bundle, "starter", device, threads, size, max_streams)
    return check_chunk(backend, chunk_ms)


def _runs_shipped_graphs(device: str) -> bool:
    """They are for the CPU, which `auto` chooses unless the only runtime here is for a GPU."""
    if device != "auto":
        return device == "cpu"
    find = importlib.util.find_spec
    if find("onnxruntime"):
        return True
    return not (any(map(find, TENSORRT_MODULES)) or (find("torch") and local_device()))


def _export(model: str, folder: Path, chunk_ms: int | None, target: Target) -> None:
    from streamtse.export.bundle import export_bundle

    export_bundle(model, folder, chunk_ms, target, say=lambda _: None)


def _fingerprint() -> str:
    """Hash the shipped weights and the code that affects a bundle, to detect stale exports."""
    package, digest = Path(streamtse.__file__).parent, hashlib.sha256()
    for folder in ("data", "model", "export", "calibration", "kernels"):
        for path in sorted((package / folder).rglob("*.*")):
            if path.parent.name != "__pycache__":
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
