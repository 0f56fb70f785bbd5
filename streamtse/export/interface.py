"""Finds what each graph reads and writes, by running it on shapes alone."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from streamtse.chunking import Chunking
from streamtse.model.codecs import DELAY_SAMPLES
from streamtse.model.ring import Tensors
from streamtse.model.steps import Steps
from streamtse.runtime.manifest import GraphSpec, Manifest, TensorSpec

START, NEXT = ".start", ".next"


class _Watched(Mapping[str, Tensor]):
    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self.read: Tensors = {}

    def __getitem__(self, name: str) -> Tensor:
        return self.read.setdefault(name, self.tensors[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)


def _meta_copy(steps: Steps) -> Steps:
    """A copy whose weights have shapes and types but no data."""
    replacements = {id(x): x.to("meta") for x in steps.buffers()}
    for x in steps.parameters():
        replacements[id(x)] = nn.Parameter(x.to("meta"), requires_grad=False)
    return copy.deepcopy(steps, replacements)


def describe(steps: Steps, slots: int = 1) -> tuple[Manifest, dict[str, list[str]]]:
    """Return a manifest, and each graph's output names in the order that it returns them."""
    programs = steps.programs()
    graphs, starts = {}, {}
    output_names: dict[str, list[str]] = {}
    steps = _meta_copy(steps)
    with torch.no_grad(), torch.device("meta"):
        tensors, caches = steps.inputs(1), steps.caches(1)
        for graph in dict.fromkeys(name for program in programs.values() for name in program):
            state = _Watched(tensors)
            results = getattr(steps, graph)(state)
            spec = graphs[graph] = GraphSpec(list(state.read), [], {}, {})
            output_names[graph] = []
            for name, value in results.items():
                if graph == "enroll":
                    output = name + START
                    starts[output] = name
                    spec.outputs.append(output)
                elif name in state.read:
                    output = name + NEXT
                    (spec.in_place if name in caches else spec.updates)[output] = name
                else:
                    output = name
                    spec.outputs.append(output)
                output_names[graph].append(output)
                tensors.setdefault(name, value)
                tensors[output] = value
    manifest = Manifest(
        model="in memory",
        weights_sha256="",
        config=dataclasses.asdict(steps.model.config),
        chunk_ms=steps.chunking.chunk_ms if isinstance(steps.chunking, Chunking) else None,
        context_seconds=steps.chunking.context_seconds,
        delay_samples=DELAY_SAMPLES,
        top_k=steps.model.config.top_k,
        precision="fp32",
        tensors={
            name: TensorSpec(
                list(x.shape), str(x.dtype).removeprefix("torch."), steps.stretches.get(name)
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
    for name, one in manifest.buffers(manifest.stream_graphs).items():
        specs[name] = dataclasses.replace(one, shape=[slots, *one.shape[1:]])
    return dataclasses.replace(manifest, tensors=specs, slots=slots), output_names
