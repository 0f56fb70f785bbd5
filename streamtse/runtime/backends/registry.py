"""The registry of backends, which chooses and loads one for a bundle.

To add a backend, write a package beside this file that defines a `BackendEntry`, and `register`
that entry below.
"""

import re
from pathlib import Path

from streamtse.errors import BackendError, SettingError
from streamtse.runtime.backends import cuda, onnx_cpu
from streamtse.runtime.backends.base import Backend, BackendEntry
from streamtse.runtime.backends.onnx_cpu import require_onnxruntime as require_onnxruntime
from streamtse.runtime.manifest import Manifest, read_manifest

AUTO = "auto"
BACKENDS: dict[str, BackendEntry] = {}
# A chunk's operations are too small to keep more threads busy.
MAX_DEFAULT_THREADS = 4
MAX_THREADS = 256


def register(entry: BackendEntry) -> None:
    """Make a backend available as the device `entry.name`."""
    if entry.name in (AUTO, *BACKENDS):
        raise SettingError(f"There is already a device named {entry.name!r}. Choose another name.")
    BACKENDS[entry.name] = entry


register(onnx_cpu.ENTRY)
register(cuda.ENTRY)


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


def check_device(device: str) -> int:
    """Refuse an unknown device. Return its index, which is the N of `cuda:N` and otherwise 0."""
    return _parse_device(device)[1]


def load_backend(folder: Path, device: str, threads: int | None) -> Backend:
    """Load a bundle on a device. `auto` is the one that it was exported for, never a substitute."""
    entry, index = _parse_device(device)
    manifest = read_manifest(folder, check_built=entry is None or entry.reads_built_files)
    entry = entry or _target_of(manifest)
    if manifest.sizes and not entry.capabilities.dynamic_shapes:
        raise BackendError(
            f"{folder} has graphs with dynamic shapes, which the {entry.name} backend cannot run. "
            "Choose another device, or export a model whose shapes are fixed."
        )
    return entry.load(folder, manifest, index, thread_count(threads))


def _target_of(manifest: Manifest) -> BackendEntry:
    """The latest registration wins, since the built-in backends claim every bundle between them."""
    return next(entry for entry in reversed(BACKENDS.values()) if entry.is_target_of(manifest))


def _parse_device(device: str) -> tuple[BackendEntry | None, int]:
    """Return the backend that a device names, or None for `auto`, and the device's index."""
    if device == AUTO:
        return None, 0
    choices = [AUTO]
    for name, entry in BACKENDS.items():
        if device == name:
            return entry, 0
        choices.append(name)
        if entry.indexed:
            if match := re.fullmatch(rf"{re.escape(name)}:(\d{{1,4}})", device):
                return entry, int(match[1])
            choices.append(f"{name}:N")
    raise SettingError(
        f"The device is {device!r}. Choose {', '.join(choices[:-1])} or {choices[-1]}."
    )
