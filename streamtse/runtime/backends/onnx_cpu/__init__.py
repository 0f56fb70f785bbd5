"""The CPU backend: ONNX Runtime, with our fused kernels where a bundle has them."""

import importlib.util
from pathlib import Path

from streamtse.errors import BackendError
from streamtse.extras import install_command
from streamtse.runtime.backends.base import Backend, BackendEntry, Capabilities
from streamtse.runtime.backends.pytorch import load_torch_bundle
from streamtse.runtime.manifest import Manifest


def require_onnxruntime() -> None:
    """Raise an error that says how to install ONNX Runtime, if it is missing."""
    if not importlib.util.find_spec("onnxruntime"):
        raise BackendError(
            f"Running graphs on the CPU needs onnxruntime. Run: {install_command('cpu')}"
        )


def _load(folder: Path, manifest: Manifest, index: int, threads: int) -> Backend:
    if manifest.backend == "torch":
        return load_torch_bundle(folder, manifest, None)
    require_onnxruntime()
    from streamtse.runtime.backends.onnx_cpu.backend import OnnxBackend

    return OnnxBackend(folder, manifest, threads)


ENTRY = BackendEntry(
    "cpu",
    # Once loaded, it has a worker for each thread if the bundle is for many streams, and it runs
    # all slots if the bundle's graphs have a fixed batch.
    Capabilities(runs_all_slots=False, graph_capture=False, dynamic_shapes=True, workers=1),
    _load,
    is_target_of=lambda manifest: manifest.gpu is None,
)
