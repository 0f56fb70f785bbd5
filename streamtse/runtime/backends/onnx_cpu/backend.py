"""ONNX Runtime on the CPU, with every input and output bound to a fixed buffer."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from streamtse.errors import BundleError
from streamtse.runtime.backends.arena import ALIGNMENT, Arena
from streamtse.runtime.backends.base import Array, BackendBase, corner, on_the_cpu
from streamtse.runtime.backends.onnx_cpu import ENTRY
from streamtse.runtime.backends.onnx_cpu.session import Session, open_session, run_session
from streamtse.runtime.backends.onnx_cpu.subgraphs import PartitionedGraphs
from streamtse.runtime.forking import repair_after_fork
from streamtse.runtime.manifest import MANIFEST, Manifest

# A smaller model's operators take microseconds. Sharing them among threads gains little on idle
# cores, and on busy ones each operator waits for a thread that has lost its core.
MIN_THREADED_BYTES = 16_000_000


class OnnxBackend(BackendBase):
    """A bundle loaded on the CPU, with an ONNX Runtime session for each graph."""

    def __init__(self, folder: Path, manifest: Manifest, threads: int) -> None:
        self.manifest = manifest
        self._folder, self._loaded = folder.resolve(), _manifest_bytes(folder)
        # One stream is quickest with all threads on its chunk, and many with one on each.
        workers = threads if (manifest.max_streams or 1) > 1 else 1
        self.capabilities = dataclasses.replace(
            ENTRY.capabilities, runs_all_slots=manifest.fixed_batch, workers=workers
        )
        size = sum(file["bytes"] for file in manifest.files.values())
        if size < MIN_THREADED_BYTES and not manifest.fused:
            threads = self.workers
        self.description = f"ONNX Runtime {ort.__version__} {on_the_cpu(threads)}"
        graphs = [*manifest.graphs, *manifest.batched.values()]
        self.partitioned, threads = None, threads // self.workers
        if fused := manifest.fused:
            # A chunk's subgraphs are too small to wake a second thread for.
            load = partial(self._load, threads=threads if manifest.sizes else 1)
            self.partitioned = PartitionedGraphs(folder, fused, threads, load)
            self.description += ", with fused kernels"
            graphs = [name for name in graphs if name not in fused.calls]
        self.sessions = {name: self._load(name, threads) for name in graphs}

    def _load(self, graph: str, threads: int) -> Session:
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        # Each session has a thread pool, which must not spin while another session works. ONNX
        # Runtime's one global pool is no way out: it would bind the host program's sessions too.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Long enough to bridge two operators. Longer, and it takes a busy core from the caller.
        options.add_session_config_entry("session.intra_op.spin_duration_us", "20")
        # TensorRT's Q/DQ pairs are to be run as written, not rewritten for the CPU.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        # An arena keeps each session's peak for ever. Only segments' large tensors earn that back;
        # a graph of fixed shape takes one planned block from the heap, which all sessions share.
        options.enable_cpu_mem_arena = bool(self.manifest.sizes)
        options.enable_mem_pattern = not self.manifest.sizes
        load = partial(open_session, self._folder, graph, options, "CPUExecutionProvider")
        return Session(load(), partial(_reload, load, self._folder, self._loaded))

    def workspace(self, graphs: list[str]) -> "OnnxWorkspace":
        return OnnxWorkspace(self, graphs)


def _manifest_bytes(folder: Path) -> bytes | None:
    return (folder / MANIFEST).read_bytes() if (folder / MANIFEST).is_file() else None


def _reload(load: Callable[[], Any], folder: Path, loaded: bytes | None) -> ort.InferenceSession:
    if _manifest_bytes(folder) != loaded:
        raise BundleError(
            f"A forked process must read {folder} again, but it has been replaced or removed. "
            "Make a new Extractor."
        )
    return load()


class OnnxWorkspace:
    """A `Workspace` of NumPy buffers. Threads may use different slots of it at once."""

    def __init__(self, backend: OnnxBackend, graphs: list[str]) -> None:
        self._backend, self._manifest = backend, backend.manifest
        self._arena, self._sizes = Arena(self._manifest.buffers(graphs)), self._manifest.sizes_at(0)
        # One large allocation gets huge pages, which the caches are read faster through.
        self._memory = np.zeros(self._arena.size + ALIGNMENT, np.uint8)
        self._arrays = self._arena.views(self._memory, self._sizes)
        self._bound: dict[tuple[str, range], Callable[[], None]] = {}
        self._used: set[int] = set()
        repair_after_fork(self)

    def _after_fork(self) -> None:
        self._bound.clear()  # these are bound to the parent's sessions

    def resize(self, **sizes: int) -> None:
        if not sizes.items() <= self._sizes.items():
            self._sizes |= sizes
            self._arrays = self._arena.views(self._memory, self._sizes)
            self._bound.clear()

    def clear(self, slot: int) -> None:
        # Untouched pages cost nothing, so an unused slot is skipped unless runs write to it.
        if slot in self._used or self._backend.capabilities.runs_all_slots:
            for array in self._arrays.values():
                array[slot] = 0
        self._used.add(slot)

    def write(self, name: str, values: Array, slot: int = 0) -> None:
        self._arrays[name][corner(values.shape, slot)] = values

    def run(self, graphs: Sequence[str], slots: range = range(1)) -> None:
        for graph, repeats in itertools.groupby(graphs):
            count, partitioned = len(list(repeats)), self._backend.partitioned
            if partitioned and partitioned.decodes(graph):
                buffers = self._part(graph, slots)
                partitioned.decode(graph, self._manifest.graphs[graph], buffers, count)
                continue
            for part in self._parts(graph, slots) * count:
                if (graph, part) not in self._bound:
                    self._bound[graph, part] = self._bind(graph, part)
                self._bound[graph, part]()

    def _parts(self, graph: str, slots: range) -> list[range]:
        if self._backend.capabilities.runs_all_slots:
            return [range(self._manifest.slots)]
        return [slots] if graph in self._manifest.batched else [range(i, i + 1) for i in slots]

    def read(self, name: str, slot: int = 0) -> Array:
        return self._arrays[name][slot : slot + 1].copy()

    def _part(self, graph: str, slots: range) -> dict[str, Array]:
        names = self._manifest.buffers([graph])
        return {name: self._arrays[name][slots.start : slots.stop] for name in names}

    def _bind(self, graph: str, slots: range) -> Callable[[], None]:
        spec = self._manifest.graphs[graph]
        batched = self._manifest.batched if len(slots) > 1 else {}
        part, partitioned = self._part(graph, slots), self._backend.partitioned
        if partitioned and graph in partitioned.graphs:
            return partial(partitioned.run, graph, spec, part)
        session = self._backend.sessions[batched.get(graph, graph)].get()
        binding = session.io_binding()
        for name in (*spec.inputs, *spec.outputs, *spec.updates, *spec.in_place):
            x = part[spec.in_place.get(name, name)]
            bind = binding.bind_input if name in spec.inputs else binding.bind_output
            bind(name, "cpu", 0, x.dtype.type, x.shape, x.ctypes.data)
        copies = [(part[state], part[new]) for new, state in spec.updates.items()]

        def run() -> None:
            run_session(session.run_with_iobinding, binding)
            for state, new in copies:
                state[...] = new

        return run
