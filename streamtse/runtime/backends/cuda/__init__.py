"""The CUDA backend: TensorRT engines, kernels or ONNX Runtime over one set of device buffers."""

from pathlib import Path

from streamtse.errors import BackendError
from streamtse.runtime.backends.base import Backend, BackendEntry, Capabilities
from streamtse.runtime.backends.pytorch import load_torch_bundle
from streamtse.runtime.manifest import Manifest


def _load(folder: Path, manifest: Manifest, index: int, threads: int) -> Backend:
    if not ENTRY.is_target_of(manifest):
        raise BackendError(
            f"{folder} was exported for the CPU, so it cannot run on cuda:{index}. "
            "Run `export-engines --backend tensorrt`."
        )
    if manifest.backend == "torch":
        return load_torch_bundle(folder, manifest, index)
    from streamtse.runtime.backends.cuda.backend import CudaBackend
    from streamtse.runtime.backends.cuda.device import Device

    return CudaBackend(folder, manifest, Device(index))


ENTRY: BackendEntry = BackendEntry(
    "cuda",
    # Each workspace has a CUDA stream of its own, and a few of them at once fill the card.
    Capabilities(runs_all_slots=True, graph_capture=True, dynamic_shapes=True, workers=4),
    _load,
    is_target_of=lambda manifest: manifest.gpu is not None,
    indexed=True,
    reads_built_files=True,
)
