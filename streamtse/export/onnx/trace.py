"""Exports one of a model's steps as an ONNX graph, with `torch.onnx.export`."""

import contextlib
import gc
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import onnx_ir as ir
import onnx_ir.passes.common as passes
import torch
from onnxscript import opset18
from torch import Tensor, nn

from streamtse.export.onnx.optimise import optimise
from streamtse.model.cache.ring import Tensors
from streamtse.runtime.manifest import TensorSpec

Step = Callable[[Tensors], Tensors]

FIRST_OPSET_WITH_ATTENTION = 23


def trace(
    step: Step,
    inputs: Mapping[str, TensorSpec],
    outputs: list[str],
    opset: int,
    largest_sizes: Mapping[str, int],
) -> ir.Model:
    """Export `step` as a graph with these inputs, and name its results `outputs`, in order.

    `largest_sizes` gives the upper bound of each dynamic axis that the inputs name.
    """
    # An example at either end of its range would be traced as a special case.
    sizes = {name: max(size // 2, 2) for name, size in largest_sizes.items()}
    examples = [
        torch.empty(spec.shape_at(sizes), dtype=getattr(torch, spec.dtype))
        for spec in inputs.values()
    ]
    dynamic_axes = [
        {spec.dynamic_axis.axis: torch.export.Dim.DYNAMIC} if spec.dynamic_axis else None
        for spec in inputs.values()
    ]
    translations: dict[Any, Any] = {}
    if opset < FIRST_OPSET_WITH_ATTENTION:
        translations[torch.ops.aten.scaled_dot_product_attention.default] = _plain_attention
    with torch.no_grad(), _quiet(), _without_garbage_collection():
        # Captured here first, so that a step that fixes a dynamic axis is an error.
        # `torch.onnx.export` would silently retry it with a smaller range.
        program = torch.export.export(
            _StepModule(step, list(inputs)),
            (examples,),
            dynamic_shapes=(dynamic_axes,),
            strict=False,
        )
        exported = torch.onnx.export(
            program,
            dynamo=True,
            opset_version=opset,
            custom_translation_table=translations,
            optimize=False,
            verbose=False,
        )
        assert exported is not None
        model = exported.model
        optimise(model)
    _name_interface(model, list(inputs), outputs)
    _strip_metadata(model)
    return model


class _StepModule(nn.Module):
    """A step as a module from a list of tensors to a list of tensors.

    The model is not a submodule, so only the weights that this step reads are exported.
    """

    def __init__(self, step: Step, input_names: list[str]) -> None:
        super().__init__()
        self.step, self.input_names = step, input_names

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return list(self.step(dict(zip(self.input_names, tensors, strict=True))).values())


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporter's warnings, such as that torchvision is missing. Errors still raise."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as restore:
        for logger in loggers:
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Tracing makes so many objects that the collector would walk the whole heap many times."""
    with contextlib.ExitStack() as restore:
        if gc.isenabled():
            restore.callback(gc.enable)
        gc.disable()
        yield


def _plain_attention(query: Any, key: Any, value: Any, attn_mask: Any) -> Any:
    """Translate attention for old opsets, where the default scales all keys and looks for NaNs."""
    op: Any = opset18  # its annotations are for scripts, not for the values traced here
    scale = op.Constant(value=ir.tensor(query.shape[3] ** -0.5, query.dtype))
    scores = op.MatMul(op.Mul(query, scale), op.Transpose(key, perm=[0, 1, 3, 2]))
    return op.MatMul(op.Softmax(op.Add(scores, attn_mask), axis=3), value)


def _name_interface(model: ir.Model, inputs: list[str], outputs: list[str]) -> None:
    # An output that is also an input, or another output, needs a node of its own to be named.
    passes.OutputFixPass()(model)
    graph = model.graph
    for value, name in zip([*graph.inputs, *graph.outputs], inputs + outputs, strict=True):
        value.name = name
    passes.NameFixPass()(model)


def _strip_metadata(model: ir.Model) -> None:
    """Remove the stack traces, which hold paths on the exporting machine."""
    graph = model.graph
    passes.ClearMetadataAndDocStringPass()(model)
    results = [value for node in graph for value in node.outputs]
    for value in (*graph.inputs, *graph.initializers.values(), *results):
        value.metadata_props.clear()
