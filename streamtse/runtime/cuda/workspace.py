"""One stream's buffers on the card. A chunk is one upload, one graph replay and one download."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from streamtse.errors import BackendError
from streamtse.runtime.backends.arena import ALIGNMENT, Arena
from streamtse.runtime.backends.base import CHUNK_INPUTS, CHUNK_OUTPUT, Array, corner
from streamtse.runtime.cuda.device import Resources
from streamtse.runtime.manifest import Manifest


class Bound(NamedTuple):
    launch: Callable[[int], None]  # enqueues the graph on the given stream
    capturable: Callable[[], bool]  # asked after a first launch
    updates_state: bool = False  # otherwise its `updates` are copied after it


class Runner(Protocol):
    """One loaded graph."""

    def bind(self, addresses: dict[str, int], resources: Resources) -> Bound: ...


class DeviceWorkspace:
    def __init__(
        self, resources: Resources, manifest: Manifest, runners: Mapping[str, Runner]
    ) -> None:
        """Allocate for the graphs in `runners`, then warm up and capture their programs."""
        self.resources, self._manifest = resources, manifest
        buffers = manifest.buffers(list(runners))
        inputs = {name: buffers[name] for name in CHUNK_INPUTS if name in buffers}
        outputs = {name: spec for name, spec in buffers.items() if name == CHUNK_OUTPUT}
        # The inputs lead both arenas, so that one copy moves them all.
        self._arena, staging = Arena(inputs | buffers), Arena(inputs | outputs)
        with resources.current():
            self._base = resources.allocate(self._arena.size)
            self._addresses = {name: self._base + at for name, at in self._arena.offsets.items()}
            pinned = resources.pinned(staging.size + ALIGNMENT)
            pinned[:] = 0
            self._staged = staging.views(pinned)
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
        self.clear()

    @property
    def captured(self) -> bool:
        return bool(self._replays)

    def _warm_up(self, program: tuple[str, ...]) -> None:
        self.clear()
        if "top_k" in self._addresses:
            self.write("top_k", np.array([1]))
        self.run(program)
        # An engine may refuse capture. A real fault comes up again in the run below.
        with self.resources.current(), suppress(BackendError):
            if all(self._bound[graph].capturable() for graph in program):
                self._replays[program] = self.resources.capture(partial(self._enqueue, program))
        self.run(program)

    def clear(self) -> None:
        for staged in self._staged.values():
            staged[...] = 0
        with self.resources.current():
            stream = self.resources.stream
            self.resources.call("cuMemsetD8Async", self._base, 0, self._arena.size, stream)

    def write(self, name: str, values: Array) -> None:
        if name in CHUNK_INPUTS:
            self._staged[name][...] = values
            return
        whole = self._zeros(name)
        whole[corner(values.shape)] = values
        with self.resources.current():
            self.resources.upload(self._addresses[name], whole)
            self.resources.wait()

    def run(self, graphs: Sequence[str]) -> None:
        resources = self.resources
        with resources.current():
            if len(self._inputs):
                resources.upload(self._base, self._inputs)
            self._replays.get(tuple(graphs), partial(self._enqueue, graphs))()
            if CHUNK_OUTPUT in self._staged:
                resources.download(self._staged[CHUNK_OUTPUT], self._addresses[CHUNK_OUTPUT])
            resources.wait()

    def read(self, name: str) -> Array:
        if name in self._staged:
            return self._staged[name].copy()
        values = self._zeros(name)
        with self.resources.current():
            self.resources.download(values, self._addresses[name])
            self.resources.wait()
        return values

    def _zeros(self, name: str) -> Array:
        return np.zeros(self._manifest.tensors[name].shape, self._manifest.tensors[name].dtype)

    def _enqueue(self, graphs: Sequence[str]) -> None:
        stream = self.resources.stream
        for graph in graphs:
            self._bound[graph].launch(stream)
            if self._bound[graph].updates_state:
                continue
            for new, state in self._manifest.graphs[graph].updates.items():
                places = self._addresses[state], self._addresses[new]
                size = self._manifest.tensors[state].nbytes
                self.resources.call("cuMemcpyDtoDAsync", *places, size, stream)
