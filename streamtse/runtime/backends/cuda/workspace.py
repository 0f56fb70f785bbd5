"""A workspace on the card. A chunk is one upload, one graph replay and one download."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from streamtse.errors import BackendError
from streamtse.runtime.backends.arena import ALIGNMENT, Arena
from streamtse.runtime.backends.base import CHUNK_INPUTS, CHUNK_OUTPUT, Array, corner
from streamtse.runtime.backends.cuda.device import Resources
from streamtse.runtime.backends.cuda.voices import Kept, VoiceMemory
from streamtse.runtime.manifest import Manifest


class Bound(NamedTuple):
    """A graph that has been bound to one workspace's buffers, and is ready to launch."""

    launch: Callable[[int], None]  # enqueues the graph on the given stream
    capturable: Callable[[], bool]  # asked after a first launch
    # Whether it writes one of the graph's `updates`. If not, it updates that state in place.
    writes: Callable[[str], bool] = lambda output: True
    # Is told the shapes of its tensors, whenever any that varies has changed.
    reshape: Callable[[dict[str, list[int]]], None] = lambda shapes: None


class Runner(ABC):
    """One loaded graph."""

    @abstractmethod
    def bind(self, addresses: dict[str, int], resources: Resources) -> Bound:
        """Bind the graph to buffers, given each one's address on the device."""

    def warmed_up(self) -> None:  # noqa: B027 - most have nothing to save
        """Note that the graph has run, and so save anything that would speed up the next load."""


class DeviceWorkspace:
    """A `Workspace` whose buffers are in the GPU's memory."""

    def __init__(
        self,
        resources: Resources,
        manifest: Manifest,
        runners: Mapping[str, Runner],
        voices: VoiceMemory,
    ) -> None:
        """Allocate for the graphs in `runners`, then warm up and capture their programs."""
        self.resources, self._manifest, self._sizes = resources, manifest, manifest.sizes_at(0)
        self._voices = voices
        self._varying = set(filter(manifest.varies, runners))
        self._reshaped: set[str] = set()
        buffers = manifest.buffers(list(runners))
        inputs = {name: buffers[name] for name in CHUNK_INPUTS if name in buffers}
        outputs = {
            k: spec for k, spec in buffers.items() if k == CHUNK_OUTPUT and not spec.dynamic_axis
        }
        # The inputs lead both arenas, so that one copy moves them all.
        # A graph's states, and their new values, lie side by side for the same reason.
        updates = (manifest.graphs[graph].updates for graph in runners)
        paired = {name: buffers[name] for x in updates for name in (*x.values(), *x)}
        self._arena, staging = Arena(inputs | paired | buffers), Arena(inputs | outputs)
        with resources.current():
            self._base = resources.allocate(self._arena.size)
            self._addresses = {name: self._base + at for name, at in self._arena.offsets.items()}
            pinned = resources.pinned(staging.size + ALIGNMENT)
            pinned[:] = 0
            self._staged = staging.views(pinned, {})
            self._inputs = pinned[-pinned.ctypes.data % ALIGNMENT :][: Arena(inputs).size]
            self._bound: dict[str, Bound] = {}
            for graph, runner in runners.items():
                shared = manifest.graphs[graph].in_place.items()
                aliases = {output: self._addresses[cache] for output, cache in shared}
                self._bound[graph] = runner.bind(self._addresses | aliases, resources)
            resources.keep_values(self._bound)
        self._replays: dict[tuple[str, ...], Callable[[], None]] = {}
        for program in manifest.programs.values():
            if set(program) <= set(runners):
                self._warm_up(tuple(program))
        self.reset()

    @property
    def captured(self) -> bool:
        """Whether any program was captured as a CUDA graph."""
        return bool(self._replays)

    def _warm_up(self, program: tuple[str, ...]) -> None:
        self.reset()
        self.run(program)
        if self._varying.intersection(program):
            return  # a recording holds on to its shapes
        # An engine may refuse capture. A real fault comes up again in the run below.
        with self.resources.current(), suppress(BackendError):
            if all(self._bound[graph].capturable() for graph in program):
                self._replays[program] = self.resources.capture(partial(self._enqueue, program))
        self.run(program)

    def reset(self) -> None:
        """Set every slot of every buffer to zero, ready for reuse."""
        for staged in self._staged.values():
            staged[...] = 0
        with self.resources.current():
            stream = self.resources.stream
            self.resources.call("cuMemsetD8Async", self._base, 0, self._arena.size, stream)

    def clear(self, slot: int) -> None:
        with self.resources.current():
            for name in self._arena.buffers.keys() - self._staged.keys():
                place, size = self._place(name, slot)
                self.resources.call("cuMemsetD8Async", place, 0, size, self.resources.stream)

    def _place(self, name: str, slot: int) -> tuple[int, int]:
        """The address and size of a slot's part of a buffer."""
        spec = self._manifest.tensors[name]
        size = spec.nbytes // spec.shape[0]
        return self._addresses[name] + slot * size, size

    def resize(self, **sizes: int) -> None:
        if not sizes.items() <= self._sizes.items():
            self._sizes |= sizes
            self._reshaped.clear()

    def keep(self, name: str) -> Kept:
        """Return a copy of an output of enrolment that stays on the card, for `write`."""
        resources, (source, size) = self.resources, self._place(name, 0)
        with resources.current():
            kept = self._voices.take(self._manifest.tensors[name])
            resources.call("cuMemcpyDtoDAsync", kept.address, source, size, resources.stream)
            resources.wait()
        return kept

    def _write_kept(self, name: str, kept: Kept, slot: int) -> None:
        """A voice's part fills its state, or is shorter on one axis, as a cache's prefix is."""
        (to, size), shape = self._place(name, slot), self._manifest.tensors[name].shape
        shorter = [axis for axis in range(1, len(shape)) if kept.spec.shape[axis] != shape[axis]]
        (axis,) = shorter or [1]
        rows = math.prod(shape[1:axis])
        with self.resources.current():
            self.resources.copy_rows(to, kept.address, rows, kept.spec.nbytes // rows, size // rows)

    def write(self, name: str, values: Array | Kept, slot: int = 0) -> None:
        if isinstance(values, Kept):
            self._write_kept(name, values, slot)
            return
        if name in CHUNK_INPUTS:
            self._staged[name][slot : slot + 1] = values
            return
        whole = self._zeros(name)
        whole[corner(values.shape)] = values
        with self.resources.current():
            # The driver has taken its own copy of pageable memory by the time that this returns.
            self.resources.upload(self._place(name, slot)[0], whole)

    def run(self, graphs: Sequence[str], slots: range = range(1)) -> None:
        resources = self.resources
        with resources.current():
            if len(self._inputs):
                resources.upload(self._base, self._inputs)
            for part in [tuple(graphs)] if tuple(graphs) in self._replays else zip(graphs):
                self._replays.get(part, partial(self._enqueue, part))()
            if CHUNK_OUTPUT in self._staged:
                resources.download(self._staged[CHUNK_OUTPUT], self._addresses[CHUNK_OUTPUT])
            resources.wait()

    def read(self, name: str, slot: int = 0) -> Array:
        if name in self._staged:
            return self._staged[name][slot : slot + 1].copy()
        values = self._zeros(name)
        with self.resources.current():
            self.resources.download(values, self._place(name, slot)[0])
            self.resources.wait()
        return values

    def _zeros(self, name: str) -> Array:
        spec = self._manifest.tensors[name]
        return np.zeros([1, *spec.shape_at(self._sizes)[1:]], spec.dtype)

    def _enqueue(self, graphs: Sequence[str]) -> None:
        stream = self.resources.stream
        for graph in graphs:
            if graph in self._varying and graph not in self._reshaped:
                tensors = self._manifest.tensors_of(graph).items()
                self._bound[graph].reshape({k: spec.shape_at(self._sizes) for k, spec in tensors})
                self._reshaped.add(graph)
            self._bound[graph].launch(stream)
            updates, writes = self._manifest.graphs[graph].updates, self._bound[graph].writes
            written = {output: state for output, state in updates.items() if writes(output)}
            for state, new, size in self._arena.copies(written):
                places = self._base + state, self._base + new
                self.resources.call("cuMemcpyDtoDAsync", *places, size, stream)
