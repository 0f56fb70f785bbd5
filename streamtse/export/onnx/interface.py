"""Finds what each graph reads and writes, by running it on the meta device, which has no data."""

import copy
import dataclasses
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor, nn

from streamtse.chunking import Chunking
from streamtse.model.cache.ring import Tensors
from streamtse.model.steps import Steps
from streamtse.runtime.manifest import GraphSpec, Manifest, TensorSpec
from streamtse.runtime.tensor_spec import with_slots

# Suffixes of the outputs that give a state its initial value, and its next one.
START, NEXT = ".start", ".next"


def describe(steps: Steps, slots: int = 1) -> tuple[Manifest, dict[str, list[str]]]:
    """Return a manifest, and each graph's output names in the order that it returns them."""
    steps = _meta_copy(steps)
    programs = steps.programs()
    tensors, caches = steps.inputs(1), steps.caches(1)
    graphs: dict[str, GraphSpec] = {}
    starts: dict[str, str] = {}
    output_names: dict[str, list[str]] = {}
    for graph in dict.fromkeys(name for program in programs.values() for name in program):
        state = _ReadRecorder(tensors)
        with torch.no_grad(), torch.device("meta"):
            results = getattr(steps, graph)(state)
        if graph == "enroll":
            outputs = {name + START: name for name in results}
            starts |= outputs
        else:
            outputs = {name + NEXT if name in state.read else name: name for name in results}
        graphs[graph] = _graph_spec(list(state.read), outputs, caches)
        output_names[graph] = list(outputs)
        for output, name in outputs.items():
            tensors.setdefault(name, results[name])
            tensors[output] = results[name]
    manifest = Manifest(
        model="in memory",
        weights_sha256="",
        config=dataclasses.asdict(steps.model.config),
        chunk_ms=steps.chunking.chunk_ms if isinstance(steps.chunking, Chunking) else None,
        context_seconds=steps.chunking.context_seconds,
        delay_samples=steps.delay_samples,
        codec=steps.model.codec_spec,
        decoding=steps.decoding,
        top_k=steps.model.config.top_k,
        precision="fp32",
        tensors={
            name: TensorSpec(
                list(x.shape), str(x.dtype).removeprefix("torch."), steps.dynamic_axes.get(name)
            )
            for name, x in tensors.items()
        },
        graphs=graphs,
        programs=programs,
        starts=starts,
        sizes=steps.sizes,
        untrained=steps.model.untrained,
    )
    specs = manifest.buffers(list(graphs))
    for name, spec in manifest.buffers(manifest.stream_graphs).items():
        specs[name] = with_slots(spec, slots)
    return dataclasses.replace(manifest, tensors=specs, slots=slots), output_names


def _graph_spec(inputs: list[str], outputs: dict[str, str], caches: Collection[str]) -> GraphSpec:
    """`outputs` maps each of the graph's outputs to the step's name for it."""
    spec = GraphSpec(inputs, [], {}, {})
    for output, name in outputs.items():
        if not output.endswith(NEXT):
            spec.outputs.append(output)
        elif name in caches:
            spec.in_place[output] = name
        else:
            spec.updates[output] = name
    return spec


def _meta_copy(steps: Steps) -> Steps:
    """A copy whose weights have shapes and types but no data."""
    replacements = {id(buffer): buffer.to("meta") for buffer in steps.buffers()}
    for parameter in steps.parameters():
        replacements[id(parameter)] = nn.Parameter(parameter.to("meta"), requires_grad=False)
    return copy.deepcopy(steps, replacements)


class _ReadRecorder(Mapping[str, Tensor]):
    """A mapping of named tensors that records which of them are read."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self.read: Tensors = {}

    def __getitem__(self, name: str) -> Tensor:
        return self.read.setdefault(name, self.tensors[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)
