"""Cuts a graph into the ONNX pieces that run between the CPU's fused kernels."""

from collections.abc import Callable, Collection
from typing import Any

import onnx_ir as ir

from streamtse.export.fused_operators import DOMAIN

Piece = dict[str, Any]
Save = Callable[[ir.Model, str], None]


def has_kernels(model: ir.Model) -> bool:
    return any(node.domain == DOMAIN for node in model.graph)


def cut(model: ir.Model, name: str, in_place: Collection[str], save: Save) -> list[Piece]:
    """Each output is made as early as it can be. Kernels write the `in_place` ones themselves."""
    graph, kernels = model.graph, [node for node in model.graph if node.domain == DOMAIN]
    after: dict[Any, int] = {}  # how many kernels must run before a value can be made
    for node in graph:
        count = max((after.get(x, 0) for x in node.inputs), default=0)
        after |= dict.fromkeys(node.outputs, kernels.index(node) + 1 if node in kernels else count)
    known, pieces = list(graph.inputs), list[Piece]()
    for index, kernel in enumerate([*kernels, None]):
        wanted: list[Any] = list(kernel.inputs if kernel else [])
        wanted += [x for x in graph.outputs if x.name not in in_place and after[x] == index]
        if wanted := [x for x in dict.fromkeys(wanted) if x not in known]:
            pieces.append({"graph": f"{name}.{index}"})
            save(_between(model, known, wanted), pieces[-1]["graph"])
        if kernel:
            pieces.append(_call(kernel))
            known += [*wanted, *kernel.outputs]
    return pieces


def cut_step(model: ir.Model, name: str, save: Save) -> list[Piece]:
    """The decode kernel does all of a step, and needs only to be told where its first one is."""
    (kernel,) = (node for node in model.graph if node.domain == DOMAIN)
    save(_between(model, list(model.graph.inputs), [kernel.inputs[1]]), f"{name}.0")
    return [{"graph": f"{name}.0"}, _call(kernel) | {"kernel": "decode"}]


def _call(kernel: ir.Node) -> Piece:
    return {
        "kernel": kernel.op_type,
        "inputs": [x.name for x in kernel.inputs if x],
        "output": kernel.outputs[0].name,
        "options": {key: x.value for key, x in kernel.attributes.items()},
    }


def _between(model: ir.Model, inputs: list[ir.Value], outputs: list[Any]) -> ir.Model:
    graph = ir.convenience.extract(model.graph, inputs, outputs)
    graph.inputs[:] = [x for x in graph.inputs if x.uses()]
    graph.opset_imports.pop(DOMAIN, None)
    return ir.Model(graph, ir_version=model.ir_version, producer_name=model.producer_name)
