"""Runs a graph as compiled kernels and small subgraphs. It needs neither torch nor Triton."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from streamtse.runtime.backends.arena import Arena
from streamtse.runtime.backends.cuda.device import Resources
from streamtse.runtime.backends.cuda.workspace import Bound, Runner
from streamtse.runtime.kernel_specs import (
    GpuKernels,
    KernelLaunch,
    SplitGraph,
    Subgraph,
    weights_file,
)
from streamtse.runtime.manifest import GraphSpec, Manifest
from streamtse.runtime.tensor_spec import TensorSpec

WARP = 32


def with_subgraphs(manifest: Manifest, graphs: Mapping[str, SplitGraph]) -> Manifest:
    """Return the manifest with the subgraphs of these split graphs added, as graphs."""
    specs, tensors = dict(manifest.graphs), dict(manifest.tensors)
    for graph, split in graphs.items():
        tensors |= split.scratch
        caches = manifest.graphs[graph].in_place
        for call in split.calls:
            if isinstance(call, Subgraph):
                in_place = {name: caches[name] for name in call.outputs if name in caches}
                outputs = [name for name in call.outputs if name not in caches]
                specs[call.graph] = GraphSpec(call.inputs, outputs, {}, in_place)
    return dataclasses.replace(manifest, graphs=specs, tensors=tensors)


class Kernels:
    """The cubins and weights that a bundle's split graphs need, on the card."""

    def __init__(
        self, folder: Path, kernels: GpuKernels, graphs: Mapping[str, SplitGraph], shared: Resources
    ) -> None:
        self._kernels, self.weights = kernels, dict[str, int]()
        calls = (call for split in graphs.values() for call in split.calls)
        self._functions = {}
        for cubin in {call.cubin for call in calls if isinstance(call, KernelLaunch)}:
            compiled, image = kernels.compiled[cubin], (folder / cubin).read_bytes()
            function = shared.function(image, compiled["name"], compiled["shared_bytes"])
            self._functions[cubin] = function
        for part in {part for split in graphs.values() for part in split.parts}:
            with np.load(folder / weights_file(part), allow_pickle=False) as file:
                arrays = dict(file)
            specs = {name: TensorSpec(list(x.shape), x.dtype.name) for name, x in arrays.items()}
            self.weights |= _allocate(specs, shared)
            for name, values in arrays.items():
                shared.upload(self.weights[name], values)
            shared.wait()

    def bind(
        self, launch: KernelLaunch, addresses: Mapping[str, int], resources: Resources
    ) -> Bound:
        """Bind one launch to buffers, given each one's address on the device."""
        compiled, driver = self._kernels.compiled[launch.cubin], resources.device.driver
        # Triton appends pointers to scratch memory, which these kernels do not use. An integer
        # argument is the low half of its cell.
        values = np.zeros(compiled["parameters"], np.int64)
        values[: len(launch.arguments)] = [
            addresses[x] if isinstance(x, str) else x for x in launch.arguments
        ]
        pointers = values.ctypes.data + 8 * np.arange(len(values), dtype=np.uint64)
        resources.keep((values, pointers))
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks
        config.blockDimX = WARP * self._kernels.sources[launch.cubin]["warps"]
        config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes, config.hStream = compiled["shared_bytes"], resources.stream
        if compiled["early"]:
            config.attrs, config.numAttrs = [_start_early(driver)], 1
        arguments = config, self._functions[launch.cubin], pointers.ctypes.data, 0
        return Bound(lambda stream: resources.call("cuLaunchKernelEx", *arguments), lambda: True)


class SplitRunner(Runner):
    """Runs one split graph: its subgraphs through `runners`, and its launches."""

    def __init__(self, split: SplitGraph, kernels: Kernels, runners: Mapping[str, Runner]) -> None:
        self._split, self._kernels = split, kernels
        self._runners = {x.graph: runners[x.graph] for x in split.calls if isinstance(x, Subgraph)}

    def bind(self, addresses: dict[str, int], resources: Resources) -> Bound:
        """Bind the graph to buffers, given each one's address on the device."""
        addresses = addresses | self._kernels.weights | _allocate(self._split.scratch, resources)
        calls = [
            self._runners[call.graph].bind(addresses, resources)
            if isinstance(call, Subgraph)
            else self._kernels.bind(call, addresses, resources)
            for call in self._split.calls
        ]
        written = {
            x for call in self._split.calls if isinstance(call, Subgraph) for x in call.outputs
        }

        def launch(stream: int) -> None:
            for call in calls:
                call.launch(stream)

        return Bound(launch, lambda: all(call.capturable() for call in calls), written.__contains__)


def _start_early(driver: Any) -> Any:
    """Return the attribute that lets a kernel start while the one before it still runs."""
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


def _allocate(specs: dict[str, TensorSpec], resources: Resources) -> dict[str, int]:
    arena = Arena(specs)
    base = resources.allocate(arena.size)
    return {name: base + offset for name, offset in arena.offsets.items()}
