"""Exports a second form of each graph that has a part which Triton's kernels can stand in for.

As on the CPU, the graph is split at that part. What is left of it becomes small ONNX subgraphs, and
the part itself a recorded list of launches, which the runtime replays with no torch and no Triton.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from streamtse.export.lowering.fused_operators import DOMAIN
from streamtse.export.lowering.operators import onnx_node
from streamtse.export.onnx.interface import NEXT
from streamtse.export.onnx.partition import SaveGraph, split_at_kernels
from streamtse.export.onnx.trace import trace
from streamtse.kernels.triton.compiler import source_hash
from streamtse.kernels.triton.launcher import Argument, Launcher, State
from streamtse.kernels.triton.steps import use_kernels
from streamtse.model.base import Model
from streamtse.model.steps import Steps
from streamtse.runtime.kernel_specs import (
    GpuKernels,
    KernelCall,
    KernelLaunch,
    KernelSource,
    SplitGraph,
    Subgraph,
    weights_file,
)
from streamtse.runtime.manifest import Manifest
from streamtse.runtime.tensor_spec import TensorSpec


class Launch(NamedTuple):
    """The arguments of one call of `Launcher.launch`."""

    source: KernelSource
    grid: tuple[int, ...]
    arguments: tuple[Argument, ...]


class Pass(NamedTuple):
    """The launches that take one part of a model from its `inputs` to its `result`."""

    part: str
    inputs: list[Tensor]
    launches: list[Launch]
    result: Tensor


class Recorder(Launcher):
    """Launches nothing. It marks a part's place in a traced graph, and lists the launches."""

    def __init__(self, gpu: str) -> None:
        super().__init__(gpu)
        self.passes: list[Pass] = []
        self.launches: list[Launch] = []

    def stand_in(
        self,
        part: str,
        run: Callable[..., Tensor],
        inputs: Sequence[Tensor | None],
        shape: tuple[int, ...],
    ) -> Tensor:
        if not torch.compiler.is_exporting():
            self.launches, dense = [], [x if x is None else x.contiguous() for x in inputs]
            given = [x for x in dense if x is not None]
            self.passes.append(Pass(part, given, self.launches, run(*dense)))
        given = [x for x in inputs if x is not None]
        return onnx_node(f"{DOMAIN}::layers", given, torch.float32, shape, stack=part)

    def empty(self, like: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def launch(
        self, source: KernelSource, grid: tuple[int, ...], arguments: tuple[Argument, ...]
    ) -> None:
        self.launches.append(Launch(source, grid, arguments))


@torch.no_grad()
def write_kernel_graphs(
    model: Model, steps: Steps, manifest: Manifest, save: SaveGraph, folder: Path
) -> GpuKernels:
    """Write the subgraphs and weights for the manifest's `kernel_parts`. This spoils `steps`."""
    assert manifest.gpu is not None
    writer = _Writer(manifest, save)
    use_kernels(steps, model, manifest.kernel_parts, writer.recorder)
    for graph in manifest.stream_graphs:
        if not manifest.varies(graph):
            writer.write(graph, getattr(steps, graph))
    for part, weights in writer.weights.items():
        np.savez(folder / weights_file(part), allow_pickle=False, **dict(weights.values()))
    return writer.kernels


def _spec(x: Tensor) -> TensorSpec:
    return TensorSpec(list(x.shape), str(x.dtype).removeprefix("torch."))


def _zeros(spec: TensorSpec) -> Tensor:
    """NumPy's zeros take no memory until they are written, and a batch's caches are gigabytes."""
    return torch.from_numpy(np.zeros(spec.shape, spec.dtype))


def _storage(x: Tensor) -> int:
    """Identify a dense tensor's memory, which a reshaped view of it shares."""
    assert x.is_contiguous()
    return id(x.untyped_storage()) if x.is_meta else x.data_ptr()


class _Writer:
    def __init__(self, manifest: Manifest, save: SaveGraph) -> None:
        self._manifest, self._save = manifest, save
        self.recorder = Recorder(str(manifest.gpu))
        self.kernels = GpuKernels(source_hash(), {}, {})
        self.weights: dict[str, dict[int, tuple[str, Any]]] = {}  # by part, and then by storage
        self._state = {name: _zeros(spec) for name, spec in manifest.tensors.items()}

    def write(self, graph: str, step: Callable[[State], dict[str, Tensor]]) -> None:
        """Split `graph`, if it has any part that kernels stand in for."""
        manifest, spec = self._manifest, self._manifest.graphs[graph]
        inputs = {name: manifest.tensors[name] for name in spec.inputs}
        self.recorder.passes = passes = list[Pass]()
        results = step(self._state)
        for name, value in results.items():
            if not value.is_floating_point():  # a later graph may index with it
                self._state[name].copy_(value)
        if not passes:
            return
        outputs = [name + NEXT if name in inputs else name for name in results]
        traced = trace(step, inputs, outputs, manifest.opset, {})
        self._private_names(traced, graph)
        split = SplitGraph([x.part for x in passes], [], {})

        def save(subgraph: ir.Model, name: str) -> None:
            ends = subgraph.graph.inputs, subgraph.graph.outputs
            for value in (value for values in ends for value in values):
                if value.name not in manifest.tensors and value.name not in spec.in_place:
                    assert value.name and value.shape is not None and value.dtype
                    dtype = value.dtype.numpy().name
                    split.scratch[value.name] = TensorSpec(list(value.shape.numpy()), dtype)
            subgraphs[name] = Subgraph(name, *([str(x.name) for x in values] for values in ends))
            self._save(subgraph, name)

        subgraphs: dict[str, Subgraph] = {}
        for call in split_at_kernels(traced, graph, (), save):
            if isinstance(call, KernelCall):
                split.calls.extend(self._launches(passes.pop(0), call, split.scratch))
            else:
                split.calls.append(subgraphs[call.graph])
        self.kernels.graphs[graph] = split

    @staticmethod
    def _private_names(traced: ir.Model, graph: str) -> None:
        """Values that cross between subgraphs become buffers, so need names of their own."""
        for node in traced.graph:
            for value in node.outputs:
                if not value.is_graph_output():
                    value.name = f"{graph}.{value.name}"

    def _launches(
        self, recorded: Pass, call: KernelCall, scratch: dict[str, TensorSpec]
    ) -> list[KernelLaunch]:
        """Name the arguments of a part's pass. Its scratch memory is added to `scratch`."""
        part, inputs, launches, result = recorded
        names = {_storage(x): name for name, x in self._state.items()}
        names |= zip(map(_storage, inputs), call.inputs, strict=True)
        names[_storage(result)] = call.output
        if call.output not in self._state:
            scratch[call.output] = _spec(result)
        weights = self.weights.setdefault(part, {})
        last_use = {
            _storage(x): index
            for index, (_, _, arguments) in enumerate(launches)
            for x in arguments
            if isinstance(x, Tensor)
        }
        busy_until: dict[str, int] = {}

        def name_of(x: Tensor | int, index: int) -> str | int:
            if isinstance(x, int):
                return x
            if not x.is_meta and _storage(x) not in names:
                name = f"{part}.weight{len(weights)}"
                return weights.setdefault(_storage(x), (name, x.detach().numpy()))[0]
            if (storage := _storage(x)) not in names:
                free = (
                    k for k, end in busy_until.items() if end < index and scratch[k] == _spec(x)
                )
                names[storage] = name = next(free, f"{call.output}.scratch{len(scratch)}")
                scratch[name], busy_until[name] = _spec(x), last_use[storage]
            return names[storage]

        return [
            KernelLaunch(
                self._cubin(source),
                list(grid),
                [name_of(x, index) for x in arguments if x is not None],
            )
            for index, (source, grid, arguments) in enumerate(launches)
        ]

    def _cubin(self, source: KernelSource) -> str:
        sources = self.kernels.sources
        same = (cubin for cubin, known in sources.items() if known == source)
        cubin = next(same, f"{source['function']}{len(sources)}.cubin")
        sources[cubin] = source
        return cubin
