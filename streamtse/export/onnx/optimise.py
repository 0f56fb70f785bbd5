"""Simplifies an exported ONNX graph.

These passes stand in for the exporter's default ones, which leave large constants unfolded and
drop the guard in `x / (y + 1e-12)` as if it were `y + 0`.
"""

import math
import sys

import onnx_ir as ir
import onnx_ir.passes.common as passes
from onnxscript import optimizer

LARGEST_FOLDED_EXPAND = 1024  # elements


def optimise(model: ir.Model) -> None:
    """Fold constants, shorten the graph and merge repeated work, in place."""
    passes.InlinePass()(model)
    optimizer.fold_constants(
        model,
        onnx_shape_inference=True,
        output_size_limit=sys.maxsize,
        should_fold=_should_fold,
    )
    for node in list(model.graph):  # a copy, or the loop would meet its own replacements
        if replacement := _as_one_reshape(node) or _square_as_product(node):
            ir.convenience.replace_nodes_and_values(
                model.graph, node, [node], replacement, node.outputs, replacement[-1].outputs
            )
    ir.passes.Sequential(
        passes.IdentityEliminationPass(),
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        # Each layer has made its own copy of the masks and distances.
        passes.DeduplicateHashedInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
    )(model)


def _should_fold(node: ir.Node) -> bool:
    """Whether to compute a node now, given that all of its inputs are constants."""
    if node.op_type == "Expand":  # a large one would be stored once for every head of every layer
        shape = node.outputs[0].shape
        if shape is None or not shape.is_static():
            return False
        return math.prod(shape.numpy()) <= LARGEST_FOLDED_EXPAND
    return node.op_type != "DequantizeLinear"  # which would turn INT8 weights back into floats


def _as_one_reshape(node: ir.Node) -> list[ir.Node]:
    """Merge a node that moves no data with the Reshape before it. Empty if that cannot be done."""
    shape = node.outputs[0].shape
    if shape is None or not _moves_no_data(node, shape):
        return []
    # Reshape can infer one dynamic axis, which also saves computing its length at run time.
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    if sizes.count(-1) > 1 or 0 in sizes:
        return []
    source = node.inputs[0]
    if source and (producer := source.producer()) and producer.op_type == "Reshape":
        source = producer.inputs[0]
    if source and source.shape == shape:
        return [ir.node("Identity", [source])]
    constant = ir.node("Constant", [], {"value": ir.tensor(sizes, ir.DataType.INT64)})
    return [constant, ir.node("Reshape", [source, *constant.outputs])]


def _moves_no_data(node: ir.Node, output_shape: ir.Shape) -> bool:
    if node.op_type != "Transpose":
        return node.op_type in ("Reshape", "Squeeze", "Unsqueeze")
    if (order := node.attributes.get_ints("perm")) is None:
        return False
    long_axes = [axis for axis, size in zip(order, output_shape, strict=True) if size != 1]
    return long_axes == sorted(long_axes)


def _square_as_product(node: ir.Node) -> list[ir.Node]:
    """ONNX Runtime's Pow takes nearly three times as long as Mul. Empty for any other node."""
    if node.op_type != "Pow":
        return []
    base, exponent = node.inputs
    constant = ir.convenience.get_const_tensor(exponent) if exponent else None
    if constant is None or constant.numpy().tolist() != 2:
        return []
    return [ir.node("Mul", [base, base])]
