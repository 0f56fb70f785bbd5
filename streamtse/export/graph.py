"""An ONNX graph under construction. Its sizes may be symbols that the inputs' shapes settle."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import onnx_ir.passes.common as passes
import sympy
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import SymInt, Tensor

IR_VERSION = 10
# Sizes are never negative, so integer division rounds the right way.
SIZE_OPERATORS = {"Add": "Add", "Mul": "Mul", "FloorDiv": "Div", "Max": "Max", "Min": "Min"}
Size = int | SymInt


@dataclass(frozen=True)
class Traced:
    """A tensor that depends on the graph's inputs. All others are computed during the export."""

    value: ir.Value
    like: Tensor  # has its shape and type, but no data


def formula(size: Size) -> sympy.Expr:
    """Unlike comparing sizes, comparing these does not pin a symbol to its example."""
    return size.node.expr if isinstance(size, SymInt) else sympy.Integer(size)


def is_fixed(*sizes: Size) -> bool:
    return all(formula(size).is_number for size in sizes)


class Graph:
    def __init__(self, opset: int) -> None:
        self.opset = opset
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="streamtse")
        self._axes: dict[sympy.Symbol, tuple[ir.Value, int, sympy.Expr]] = {}

    def input(self, name: str, like: Tensor) -> Traced:
        traced = self.typed(ir.Value(name=name), like)
        self._graph.inputs.append(traced.value)
        for axis, size in enumerate(map(formula, like.shape)):
            for symbol in size.free_symbols:
                self._axes.setdefault(symbol, (traced.value, axis, size))
        return traced

    def output(self, name: str, x: Traced | Tensor) -> None:
        value = self.value(x)
        if value.producer() is None or value.is_graph_output():
            value = self.op("Identity", value)
        value.name = name
        self._graph.outputs.append(self.typed(value, x.like if isinstance(x, Traced) else x).value)

    @staticmethod
    def typed(value: ir.Value, like: Tensor) -> Traced:
        value.dtype = from_torch_dtype(like.dtype)
        value.shape = ir.Shape(int(n) if is_fixed(n) else str(formula(n)) for n in like.shape)
        return Traced(value, like)

    def ops(self, name: str, count: int, *inputs: Any, **attributes: Any) -> Sequence[ir.Value]:
        domain, _, name = name.rpartition("::")
        self._graph.opset_imports.setdefault(domain, 1)
        values = [None if x is None else self.value(x) for x in inputs]
        self._graph.append(
            node := ir.node(name, values, attributes, domain=domain, num_outputs=count)
        )
        return node.outputs

    def op(self, name: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.ops(name, 1, *inputs, **attributes)[0]

    def value(self, x: Any, dtype: torch.dtype | None = None) -> ir.Value:
        """A tensor, number, size or list of sizes, as a value of this type."""
        if isinstance(x, list | tuple):
            if is_fixed(*x):
                return self.value(torch.tensor([int(size) for size in x], dtype=torch.int64))
            return self.op("Concat", *(self._size(formula(size)) for size in x), axis=0)
        if isinstance(x, SymInt):
            scalar = self.op("Squeeze", self._size(formula(x)), [0])
            x = self.typed(scalar, torch.zeros((), dtype=torch.int64))
        if isinstance(x, Traced):
            if dtype is None or dtype == x.like.dtype:
                return x.value
            return self.op("Cast", x.value, to=from_torch_dtype(dtype))
        if isinstance(x, ir.Value):
            return x
        array = torch.as_tensor(x, dtype=dtype).detach().contiguous().numpy()
        name = f"constant{len(self._graph.initializers)}"
        self._graph.register_initializer(value := ir.val(name, const_value=ir.tensor(array)))
        return value

    def _size(self, size: sympy.Expr) -> ir.Value:
        if size.is_number:
            return self.value([int(size)])
        if size in self._axes:
            source, axis, length = self._axes[size]
            offset, scale = int(length.subs(size, 0)), int(length.coeff(size))
            value = self.op("Gather", self.op("Shape", source), [axis])
            return (
                value
                if length == size
                else self.op("Div", self.op("Sub", value, [offset]), [scale])
            )
        operator = functools.partial(self.op, SIZE_OPERATORS[size.func.__name__])
        return functools.reduce(operator, map(self._size, size.args))

    def model(self) -> ir.Model:
        model = ir.Model(self._graph, ir_version=IR_VERSION, producer_name="streamtse")
        passes.RemoveUnusedNodesPass()(model)
        # Each layer has made its own copy of the masks and distances.
        passes.DeduplicateHashedInitializersPass()(model)
        passes.CommonSubexpressionEliminationPass()(model)
        return model
