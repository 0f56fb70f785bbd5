"""A workspace of PyTorch tensors, and one that replays its programs as CUDA graphs."""

import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from streamtse.errors import BackendError
from streamtse.export.onnx.interface import NEXT, START
from streamtse.model.cache.ring import Tensors
from streamtse.runtime.backends.base import CHUNK_INPUTS, CHUNK_OUTPUT, Array, corner
from streamtse.runtime.backends.cuda.device import Device, Resources
from streamtse.runtime.manifest import Manifest

Graphs = Mapping[str, Callable[[Tensors], Tensors]]
# Each captured batch size is this many times the one before.
BATCH_GROWTH = 4
_CAPTURING = threading.Lock()  # PyTorch allows one capture at a time in a process
_SPARE_STREAMS: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class TorchWorkspace:
    """Holds the buffers of a stream or a batch as tensors, and runs graphs on them eagerly."""

    @torch.inference_mode()
    def __init__(self, manifest: Manifest, graphs: Graphs, device: torch.device) -> None:
        self._graphs, self._sizes = graphs, manifest.sizes_at(0)
        self._suffix = START if list(graphs) == ["enroll"] else ""
        specs = manifest.buffers(list(graphs)).items()
        self._specs = {name: spec for name, spec in specs if not name.endswith(NEXT)}
        self._storage = {
            name: torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype), device=device)
            for name, spec in self._specs.items()
        }
        self.resize()

    def resize(self, **sizes: int) -> None:
        """Set the lengths of dynamic axes. The tensors remain views of the same storage."""
        self._sizes |= sizes
        shapes = {name: spec.shape_at(self._sizes) for name, spec in self._specs.items()}
        self._tensors = {
            name: self._storage[name].view(-1)[: math.prod(shape)].view(shape)
            for name, shape in shapes.items()
        }

    @torch.inference_mode()
    def clear(self, slot: int) -> None:
        """Zero a slot's row in every buffer."""
        for tensor in self._tensors.values():
            tensor[slot] = 0

    @torch.inference_mode()
    def write(self, name: str, values: Array, slot: int = 0) -> None:
        """Copy `values` into the start of a slot's row in the named buffer."""
        self._tensors[name][corner(values.shape, slot)].copy_(torch.tensor(values))

    @torch.inference_mode()
    def run(self, graphs: Sequence[str], slots: range = range(1)) -> None:
        """Run the graphs in order on the slots up to the last of `slots`, and wait for them."""
        self._launch(graphs, slots.stop)
        if (device := next(iter(self._storage.values())).device).type == "cuda":
            torch.cuda.current_stream(device).synchronize()

    def read(self, name: str, slot: int = 0) -> Array:
        """Return a copy of a slot's row in the named buffer."""
        return self._tensors[name][slot : slot + 1].cpu().numpy().copy()

    def _launch(self, graphs: Sequence[str], slots: int) -> None:
        tensors = {name: x[:slots] for name, x in self._tensors.items()}
        for graph in graphs:
            for name, value in self._graphs[graph](tensors).items():
                buffer = tensors[name + self._suffix]
                if value is not buffer:  # KV caches are updated in place.
                    buffer.copy_(value)


class GraphWorkspace(TorchWorkspace):
    """Has a CUDA stream of its own, on which a chunk is one graph replay and one wait.

    Each program is captured for a few batch sizes, and a run takes the smallest that reaches its
    last slot. The chunk's inputs and output cross within the graph, through pinned memory. Graphs
    with dynamic axes cannot be captured, and run eagerly.
    """

    def __init__(self, manifest: Manifest, graphs: Graphs, device: torch.device) -> None:
        self._stream, self._memory = _own_stream(self, device), torch.cuda.graph_pool_handle()
        self._replays: dict[tuple[tuple[str, ...], int], torch.cuda.CUDAGraph] = {}
        self._rows: dict[int, list[Tensor]] = {}
        with self._on_stream():
            super().__init__(manifest, graphs, device)
            self._pinned = {
                name: torch.zeros(x.shape, dtype=x.dtype, pin_memory=True)
                for name, x in self._tensors.items()
                if name in (*CHUNK_INPUTS, CHUNK_OUTPUT) and not manifest.sizes
            }
            self._staged = {name: x.numpy() for name, x in self._pinned.items()}
            slots = len(next(iter(self._tensors.values())))
            sizes = (BATCH_GROWTH**power for power in range(slots.bit_length()))
            self._batch_sizes = sorted({min(size, slots) for size in sizes} | {slots})
            self._fixed = {graph for graph in graphs if not manifest.varies(graph)}
            programs = {tuple(x) for x in manifest.programs.values() if set(x) <= self._fixed}
            # The largest comes first, so that the others fit in the scratch memory that it took.
            for size in reversed(self._batch_sizes):
                # Libraries' lazy set-up cannot be captured.
                self._launch([graph for graph in graphs if graph in self._fixed], size)
                for program in programs:
                    self._capture(program, size).replay()
        self.reset()

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        try:
            with torch.inference_mode(), torch.cuda.stream(self._stream):
                yield
        except torch.OutOfMemoryError as error:
            raise BackendError(
                "The GPU has no memory left for more streams. Lower max_streams or --context."
            ) from error

    def _capture(self, graphs: tuple[str, ...], slots: int) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with _CAPTURING:
            # Relaxed, so that other threads may go on allocating and waiting.
            graph.capture_begin(self._memory, capture_error_mode="relaxed")
            try:
                for name in self._pinned.keys() - {CHUNK_OUTPUT}:
                    self._tensors[name][:slots].copy_(self._pinned[name][:slots], True)
                self._launch(graphs, slots)
                if CHUNK_OUTPUT in self._pinned:
                    output = self._tensors[CHUNK_OUTPUT][:slots]
                    self._pinned[CHUNK_OUTPUT][:slots].copy_(output, True)
            finally:
                graph.capture_end()
        self._replays[graphs, slots] = graph
        return graph

    def reset(self) -> None:
        """Set every slot of every buffer to zero, ready for reuse."""
        with self._on_stream():
            torch._foreach_zero_([_as_bytes(x) for x in self._storage.values()])
        self._stream.synchronize()
        for staged in self._staged.values():
            staged[...] = 0

    def clear(self, slot: int) -> None:
        with self._on_stream():
            if slot not in self._rows:
                self._rows[slot] = [_as_bytes(x[slot]) for x in self._storage.values()]
            torch._foreach_zero_(self._rows[slot])

    def keep(self, name: str) -> Any:
        """Return a copy of a buffer's first slot that stays on the card, for `write`."""
        with self._on_stream():
            kept = self._tensors[name][:1].clone()
        self._stream.synchronize()
        return kept

    def write(self, name: str, values: Array | Tensor, slot: int = 0) -> None:
        if name in self._staged:
            self._staged[name][slot : slot + 1] = values
        else:
            with self._on_stream():
                source = values if isinstance(values, Tensor) else torch.tensor(values)
                self._tensors[name][corner(values.shape, slot)].copy_(source, non_blocking=True)

    def run(self, graphs: Sequence[str], slots: range = range(1)) -> None:
        size, program = next(x for x in self._batch_sizes if x >= slots.stop), tuple(graphs)
        with self._on_stream():
            for part in [program] if (program, size) in self._replays else zip(graphs):
                if part[0] in self._fixed:
                    (self._replays.get((part, size)) or self._capture(part, size)).replay()
                else:
                    self._launch(part, size)
        self._stream.synchronize()

    def read(self, name: str, slot: int = 0) -> Array:
        if name in self._staged:
            return self._staged[name][slot : slot + 1].copy()
        with self._on_stream():
            return super().read(name, slot)


def _own_stream(owner: object, device: torch.device) -> torch.cuda.Stream:
    """Lend `owner` a stream. PyTorch's own come from a pool of 32, and so may be shared.

    They are reused, and never destroyed, because PyTorch holds memory for each that it has seen.
    """
    spare = _SPARE_STREAMS[device]
    try:
        stream = spare.pop()
    except IndexError:
        stream = torch.cuda.ExternalStream(Resources(Device(device.index)).stream, device)
    weakref.finalize(owner, spare.append, stream)
    return stream


def _as_bytes(x: Tensor) -> Tensor:
    """Tensors of one type can all be zeroed in one launch."""
    return x.view(-1).view(torch.uint8)
