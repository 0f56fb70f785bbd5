"""ONNX Runtime on the CPU, with every input and output bound to a fixed buffer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from streamtse.errors import BackendError
from streamtse.runtime.backends.arena import ALIGNMENT, Arena
from streamtse.runtime.backends.base import Array, corner, on_the_cpu
from streamtse.runtime.manifest import Manifest


def open_session(
    folder: Path, graph: str, options: ort.SessionOptions, provider: Any
) -> ort.InferenceSession:
    options.log_severity_level = 4  # failures arrive as exceptions
    try:
        return ort.InferenceSession(
            folder / f"{graph}.onnx", options, [provider], enable_fallback=False
        )
    except Exception as error:  # its exceptions have no base class of their own
        raise BackendError(
            f"ONNX Runtime {ort.__version__} cannot load {graph}.onnx "
            f"({' '.join(str(error).split())}). Check its installation, or rerun `export-engines`."
        ) from error


class OnnxBackend:
    replays = False

    def __init__(self, folder: Path, manifest: Manifest, threads: int) -> None:
        self.manifest = manifest
        self.description = f"ONNX Runtime {ort.__version__} {on_the_cpu(threads)}"
        self.sessions = {name: self._load(folder, name, threads) for name in manifest.graphs}

    def _load(self, folder: Path, graph: str, threads: int) -> ort.InferenceSession:
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        # Each session has a thread pool, which must not spin while another session works. ONNX
        # Runtime's one global pool is no way out: it would bind the host program's sessions too.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # TensorRT's Q/DQ pairs are to be run as written, not rewritten for the CPU.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        # An arena keeps its peak for ever, which only the graphs of every chunk earn back.
        options.enable_cpu_mem_arena = graph not in ("enroll", "codec_first")
        return open_session(folder, graph, options, "CPUExecutionProvider")

    def workspace(self, graphs: list[str]) -> "OnnxWorkspace":
        return OnnxWorkspace(self, graphs)


class OnnxWorkspace:
    def __init__(self, backend: OnnxBackend, graphs: list[str]) -> None:
        self._backend, self._sizes = backend, backend.manifest.sizes_at(0)
        self._arena = Arena(backend.manifest.buffers(graphs))
        # One large allocation gets huge pages, which the caches are read faster through.
        self._memory = np.zeros(self._arena.size + ALIGNMENT, np.uint8)
        self._bound: dict[str, tuple[ort.IOBinding, list[tuple[Array, Array]]]] = {}

    def _array(self, name: str) -> Array:
        return self._arena.view(self._memory, name, self._sizes)

    def _bind(self, graph: str) -> tuple[ort.IOBinding, list[tuple[Array, Array]]]:
        spec = self._backend.manifest.graphs[graph]
        binding = self._backend.sessions[graph].io_binding()
        for name in (*spec.inputs, *spec.outputs, *spec.updates, *spec.in_place):
            x = self._array(spec.in_place.get(name, name))
            bind = binding.bind_input if name in spec.inputs else binding.bind_output
            bind(name, "cpu", 0, x.dtype.type, x.shape, x.ctypes.data)
        return binding, [(self._array(state), self._array(x)) for x, state in spec.updates.items()]

    def resize(self, **sizes: int) -> None:
        if not sizes.items() <= self._sizes.items():
            self._sizes |= sizes
            self._bound.clear()

    def write(self, name: str, values: Array) -> None:
        self._array(name)[corner(values.shape)] = values

    def run(self, graphs: Sequence[str]) -> None:
        for graph in graphs:
            if graph not in self._bound:
                self._bound[graph] = self._bind(graph)
            binding, copies = self._bound[graph]
            self._backend.sessions[graph].run_with_iobinding(binding)
            for state, new in copies:
                state[...] = new

    def read(self, name: str) -> Array:
        return self._array(name).copy()
