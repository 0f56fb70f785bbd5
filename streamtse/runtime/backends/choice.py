"""Choosing and loading the backend for a bundle."""

import os
from pathlib import Path

from streamtse.errors import BackendError, SettingError
from streamtse.runtime.backends.base import Backend
from streamtse.runtime.manifest import read_manifest

# A chunk's operations are too small to keep more threads busy.
MAX_DEFAULT_THREADS = 4
MAX_THREADS = 256


def thread_count(threads: int | None) -> int:
    if threads is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(cores or 1, MAX_DEFAULT_THREADS)
    if threads not in range(1, MAX_THREADS + 1):
        raise SettingError(f"threads is {threads!r}. Choose 1 to {MAX_THREADS}.")
    return threads


def load_backend(folder: Path, device: str, threads: int | None) -> Backend:
    if device not in ("auto", "cpu"):
        raise BackendError(f"There is no backend for the device {device!r}. Choose auto or cpu.")
    from streamtse.runtime.backends.onnx import OnnxBackend

    return OnnxBackend(folder, read_manifest(folder), thread_count(threads))
