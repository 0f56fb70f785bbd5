"""ONNX Runtime's CUDA provider, bound to our device buffers."""

from pathlib import Path
from typing import Any

import numpy as np

from streamtse.errors import BackendError
from streamtse.extras import install_command
from streamtse.runtime.backends.cuda.device import Device, Resources
from streamtse.runtime.backends.cuda.installs import VOLTA, require_driver
from streamtse.runtime.backends.cuda.workspace import Bound, Runner
from streamtse.runtime.manifest import Manifest

PROVIDER = "CUDAExecutionProvider"


def has_cuda_provider() -> bool:
    """Whether onnxruntime-gpu is installed. It may still fail to load CUDA's libraries."""
    try:
        import onnxruntime

        return PROVIDER in onnxruntime.get_available_providers()
    except (ImportError, AttributeError):  # Uninstalling one build leaves the other's folder bare.
        return False


def require_cuda_provider(card: Device) -> None:
    """Raise an error that says what to install, unless onnxruntime-gpu suits this card's driver."""
    if not has_cuda_provider():
        extra = "v100" if card.architecture == VOLTA else "onnx-gpu"
        raise BackendError(
            "This needs onnxruntime-gpu. Run `pip uninstall onnxruntime onnxruntime-gpu`, as they "
            f"share a folder; then run: {install_command(extra)}"
        )
    import onnxruntime

    if cuda := getattr(onnxruntime, "cuda_version", None):
        require_driver(card, "onnxruntime-gpu", int(cuda.partition(".")[0]))


def load_sessions(
    folder: Path, manifest: Manifest, shared: Resources
) -> tuple[str, dict[str, Runner]]:
    """Load a bundle's graphs. Return the library's description, and each graph's runner."""
    require_cuda_provider(shared.device)
    import onnxruntime as ort

    from streamtse.runtime.backends.onnx_cpu.session import open_session

    ort.preload_dlls()  # finds CUDA and cuDNN where pip puts them
    runners: dict[str, Runner] = {}
    for graph in manifest.graphs:
        options = ort.SessionOptions()
        # Left to itself, it moves work to the CPU and only logs that. But a graph with dynamic
        # axes computes its shapes there on purpose.
        if not manifest.varies(graph):
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        provider = (PROVIDER, {"device_id": shared.device.index, "use_tf32": 0})
        session = open_session(folder, graph, options, provider)
        if session.get_providers()[0] != PROVIDER:
            raise BackendError(
                f"ONNX Runtime cannot load its CUDA libraries, and would run {graph} on the CPU. "
                f"Run: {install_command('onnx-gpu')}"
            )
        runners[graph] = SessionRunner(session, manifest, graph)
    return f"ONNX Runtime {ort.__version__}", runners


class SessionRunner(Runner):
    """Runs one graph as a session of ONNX Runtime's CUDA provider."""

    def __init__(self, session: Any, manifest: Manifest, graph: str) -> None:
        self._session, self._tensors = session, manifest.tensors_of(graph)
        self._inputs = manifest.graphs[graph].inputs

    def bind(self, addresses: dict[str, int], resources: Resources) -> Bound:
        from streamtse.runtime.backends.onnx_cpu.session import run_session

        session, binding = self._session, self._session.io_binding()

        def reshape(shapes: dict[str, list[int]]) -> None:
            for name, shape in shapes.items():
                bind = binding.bind_input if name in self._inputs else binding.bind_output
                element = np.dtype(self._tensors[name].dtype).type
                bind(name, "cuda", resources.device.index, element, shape, addresses[name])

        def launch(stream: int) -> None:
            # A session has a stream of its own, and waits for it before it returns.
            resources.wait()
            run_session(session.run_with_iobinding, binding)

        reshape({name: spec.shape for name, spec in self._tensors.items()})
        return Bound(launch, lambda: False, reshape=reshape)
