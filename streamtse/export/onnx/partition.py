"""Splits a graph into the ONNX subgraphs that run between the CPU's fused kernels."""

from collections.abc import Callable, Collection

import msgspec
import onnx_ir as ir

from streamtse.export.lowering.fused_operators import DOMAIN
from streamtse.runtime.kernel_specs import Call, KernelCall, SubgraphCall

SaveGraph = Callable[[ir.Model, str], None]


def kernel_nodes(model: ir.Model) -> list[ir.Node]:
    """Return the nodes that stand for fused kernels, in the order that they run."""
    return [node for node in model.graph if node.domain == DOMAIN]


def split_at_kernels(
    model: ir.Model, name: str, in_place: Collection[str], save: SaveGraph
) -> list[Call]:
    """Save the subgraphs as `name`.0, `name`.1 and so on, and return the calls that run the graph.

    Each output comes from the earliest subgraph that can compute it. The `in_place` outputs are
    KV caches, which the kernels write themselves.
    """
    graph, kernels = model.graph, kernel_nodes(model)
    kernels_before = _kernels_before(graph, kernels)
    outputs = [value for value in graph.outputs if value.name not in in_place]
    available = list(graph.inputs)
    calls: list[Call] = []
    for index, kernel in enumerate([*kernels, None]):
        needed = [value for value in kernel.inputs if value] if kernel else []
        needed += [value for value in outputs if kernels_before.get(value, 0) == index]
        missing = [value for value in dict.fromkeys(needed) if value not in available]
        if missing:
            save(_subgraph(model, available, missing), f"{name}.{index}")
            calls.append(SubgraphCall(f"{name}.{index}"))
        if kernel:
            calls.append(_kernel_call(kernel))
            available += [*missing, *kernel.outputs]
    return calls


def split_decode_step(model: ir.Model, name: str, save: SaveGraph) -> list[Call]:
    """Like `split_at_kernels`, for a decode step.

    The decode kernel also embeds and samples, so only its starting position is computed in ONNX.
    """
    (kernel,) = kernel_nodes(model)
    position = kernel.inputs[1]
    assert position is not None
    save(_subgraph(model, list(model.graph.inputs), [position]), f"{name}.0")
    return [
        SubgraphCall(f"{name}.0"),
        msgspec.structs.replace(_kernel_call(kernel), kernel="decode"),
    ]


def _kernels_before(graph: ir.Graph, kernels: list[ir.Node]) -> dict[ir.Value, int]:
    """How many of the kernels must run before each node's outputs can be computed."""
    counts: dict[ir.Value, int] = {}
    for node in graph:
        if node in kernels:
            count = kernels.index(node) + 1
        else:
            count = max((counts.get(value, 0) for value in node.inputs if value), default=0)
        counts |= dict.fromkeys(node.outputs, count)
    return counts


def _kernel_call(kernel: ir.Node) -> KernelCall:
    fields = {
        "kernel": kernel.op_type,
        "inputs": [value.name for value in kernel.inputs if value],
        "output": kernel.outputs[0].name,
        "options": {key: attribute.value for key, attribute in kernel.attributes.items()},
    }
    return msgspec.convert(fields, KernelCall)


def _subgraph(model: ir.Model, inputs: list[ir.Value], outputs: list[ir.Value]) -> ir.Model:
    graph = ir.convenience.extract(model.graph, inputs, outputs)
    graph.inputs[:] = [value for value in graph.inputs if value.uses()]
    graph.opset_imports.pop(DOMAIN, None)
    return ir.Model(graph, ir_version=model.ir_version, producer_name=model.producer_name)
