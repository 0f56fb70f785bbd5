"""Traces one of the model's steps to an ONNX graph."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir
import onnx_ir.passes.common as passes
import onnxscript.optimizer
import torch
from torch import Tensor, nn

from streamtse.model.ring import Tensors
from streamtse.model.steps import Steps

# Large enough to fold position tables and transposed weights into constants.
FOLD_LIMIT = 1 << 24


class _Graph(nn.Module):
    def __init__(self, steps: Steps, name: str, inputs: list[str]) -> None:
        super().__init__()
        self.steps, self.name, self.inputs = steps, name, inputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        state = dict(zip(self.inputs, tensors, strict=True))
        return tuple(getattr(self.steps, self.name)(state).values())


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's notes are about its own internals; parity is checked afterwards."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def trace(steps: Steps, name: str, inputs: Tensors, outputs: list[str], opset: int) -> ir.Model:
    graph = _Graph(steps, name, list(inputs)).eval()
    with _quiet():
        program = torch.onnx.export(
            graph,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            opset_version=opset,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        model = program.model
        onnxscript.optimizer.optimize_ir(
            model,
            input_size_limit=FOLD_LIMIT,
            output_size_limit=FOLD_LIMIT,
            # A folded Expand would be stored once for every head of every layer.
            should_fold=lambda node: False if node.op_type == "Expand" else None,
        )
    # Folding gives each layer its own copy of the masks and distances.
    passes.DeduplicateHashedInitializersPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    # Stack traces hold the paths of the machine that exported.
    for item in (model.graph, *model.graph):
        item.metadata_props.clear()
    return model
