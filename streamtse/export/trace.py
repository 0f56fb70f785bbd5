"""Traces one of the model's steps to an ONNX graph.

PyTorch records the operators and `translations` writes each one out. `torch.onnx.export` would do
both, but takes several times as long over these graphs, and users wait for it on their first run.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
import torch
from torch import SymInt, Tensor, fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from streamtse.export.graph import Graph, Traced, is_fixed
from streamtse.export.translations import TRANSLATIONS
from streamtse.model.ring import Tensors
from streamtse.runtime.manifest import TensorSpec

# An expanded constant would be stored once for every head of every layer.
NEVER_FOLDED = ("expand", "expand_as", "onnx", "onnx_lstm")


def trace(
    step: Callable[[Tensors], Tensors], inputs: Mapping[str, TensorSpec], outputs: list[str],
    opset: int, largest_sizes: Mapping[str, int],
) -> ir.Model:  # fmt: skip
    fakes = FakeTensorMode(
        allow_non_fake_inputs=True, shape_env=ShapeEnv(duck_shape=False), static_shapes=True
    )
    # An example at either end of its range would be traced as a special case.
    sizes = {
        name: fakes.from_tensor(torch.empty(size // 2), static_shapes=False).shape[0]
        for name, size in largest_sizes.items()
    }
    with torch.no_grad(), fakes:
        examples = [
            torch.empty(x.shape_at(sizes), dtype=getattr(torch, x.dtype)) for x in inputs.values()
        ]
        recorded = make_fx(
            lambda *tensors: list(step(dict(zip(inputs, tensors, strict=True))).values()),
            pre_dispatch=True,
        )(*examples)
    if pinned := [name for name, size in sizes.items() if is_fixed(size)]:
        raise NotImplementedError(f"{step.__name__} works for only one value of {pinned}")
    graph = Graph(opset)
    with torch.no_grad():
        results = _Translator(recorded, graph).run(*map(graph.input, inputs, examples))
    for name, result in zip(outputs, results, strict=True):
        graph.output(name, result)
    return graph.model()


class _Translator(fx.Interpreter):
    """Runs what is constant, and adds the rest to the graph."""

    def __init__(self, recorded: fx.GraphModule, graph: Graph) -> None:
        super().__init__(recorded)
        self._target = graph

    def run_node(self, n: fx.Node) -> Any:
        example: Any = n.meta.get("val")
        if isinstance(example, SymInt | int):
            return int(example) if is_fixed(example) else example
        if n.op != "call_function" or n.target is operator.getitem:
            return super().run_node(n)
        arguments, keywords = self.fetch_args_kwargs_from_env(n)
        name = n.target.__name__.split(".")[0]  # type: ignore[union-attr]
        leaves: list[Any] = []
        fx.node.map_aggregate(arguments, leaves.append)
        if name not in NEVER_FOLDED and not any(isinstance(x, Traced | SymInt) for x in leaves):
            return super().run_node(n)
        if name not in TRANSLATIONS:
            raise NotImplementedError(f"{n.target} has no entry in export/translations.py")
        result = TRANSLATIONS[name](self._target, example, *arguments, **keywords)
        if isinstance(example, Tensor):
            return Graph.typed(result, example) if isinstance(result, ir.Value) else result
        return list(map(Graph.typed, result, example))
