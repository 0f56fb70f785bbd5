"""Choosing and loading the backend for a bundle."""

import importlib.util
import re
from pathlib import Path

from streamtse.errors import BackendError, SettingError
from streamtse.extras import install_command
from streamtse.runtime.backends.base import Backend
from streamtse.runtime.manifest import read_manifest

# A chunk's operations are too small to keep more threads busy.
MAX_DEFAULT_THREADS = 4
MAX_THREADS = 256


def usable_cores() -> int:
    """Count the cores that this process may use, given its affinity and container's CPU quota."""
    from joblib import cpu_count  # slow to import

    return cpu_count()


def thread_count(threads: int | None) -> int:
    """Return how many threads to run. More than there are cores would only wait for each other."""
    threads = MAX_DEFAULT_THREADS if threads is None else threads
    if threads not in range(1, MAX_THREADS + 1):
        raise SettingError(f"threads is {threads!r}. Choose 1 to {MAX_THREADS}.")
    return 1 if threads == 1 else min(threads, usable_cores())


def require_onnxruntime() -> None:
    if not importlib.util.find_spec("onnxruntime"):
        raise BackendError(
            f"Running graphs on the CPU needs onnxruntime. Run: {install_command('cpu')}"
        )


def check_device(device: str) -> int:
    """Return the index of the GPU that it would use."""
    if not (choice := re.fullmatch(r"auto|cpu|cuda(?::(\d{1,4}))?", device)):
        raise SettingError(f"The device is {device!r}. Choose auto, cpu, cuda or cuda:N.")
    return int(choice[1] or 0)


def load_backend(folder: Path, device: str, threads: int | None) -> Backend:
    """`auto` is the device that the bundle was exported for, never a substitute."""
    index = check_device(device)
    manifest, threads = read_manifest(folder, check_built=device != "cpu"), thread_count(threads)
    if device == "cpu" or (device == "auto" and manifest.gpu is None):
        require_onnxruntime()
        from streamtse.runtime.backends.onnx_cpu.backend import OnnxBackend

        return OnnxBackend(folder, manifest, threads)
    if manifest.gpu is None:
        raise BackendError(
            f"{folder} was exported for the CPU, so it cannot run on {device}. "
            "Run `export-engines --backend tensorrt`."
        )
    from streamtse.runtime.backends.cuda.backend import CudaBackend
    from streamtse.runtime.backends.cuda.device import Device

    return CudaBackend(folder, manifest, Device(index))
