"""The ONNX form of each PyTorch operator that the models use.

A translation is given the graph, an example of the result and the operator's own arguments.
"""

import json
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch import SymInt, Tensor

from streamtse.export.graph import Graph, Size, Traced, formula, is_fixed

FIRST_OPSET_WITH_ATTENTION = 23
END = 2**31 - 1
ELEMENTWISE = {
    "abs": "Abs", "add": "Add", "div": "Div", "exp": "Exp", "log": "Log", "maximum": "Max",
    "minimum": "Min", "mul": "Mul", "neg": "Neg", "relu": "Relu", "remainder": "Mod",
    "round": "Round", "sigmoid": "Sigmoid", "sin": "Sin", "gelu": "Gelu",
    "sqrt": "Sqrt", "sub": "Sub", "tanh": "Tanh",
    "matmul": "MatMul", "__and__": "And", "__or__": "Or",
}  # fmt: skip
COMPARISONS = {
    "eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less",
}  # fmt: skip
REDUCTIONS = {"amax": "ReduceMax", "mean": "ReduceMean", "sum": "ReduceSum"}
Translation = Callable[..., Any]
TRANSLATIONS: dict[str, Translation] = {}


def translates(*names: str) -> Callable[[Translation], Translation]:
    def register(function: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(names, function))
        return function

    return register


def _like(x: Traced | Tensor) -> Tensor:
    return x.like if isinstance(x, Traced) else x


def _same_shape(x: Traced | Tensor, out: Tensor) -> bool:
    return list(map(formula, _like(x).shape)) == list(map(formula, out.shape))


def _elementwise(name: str) -> Translation:
    return lambda g, out, *inputs: g.op(name, *(g.value(x, out.dtype) for x in inputs))


def _comparison(name: str) -> Translation:
    def compare(g: Graph, out: Tensor, *pair: Any) -> ir.Value:
        samples: list[Any] = [
            torch.zeros([1] * _like(x).ndim, dtype=_like(x).dtype)
            if isinstance(x, Traced | Tensor) else 0 if isinstance(x, SymInt) else x
            for x in pair
        ]  # fmt: skip
        return g.op(name, *(g.value(x, torch.result_type(*samples)) for x in pair))

    return compare


def _reduction(name: str) -> Translation:
    return lambda g, out, x, axes, keepdim=False, dtype=None: g.op(
        name, g.value(x, out.dtype), axes, keepdims=int(keepdim)
    )


for table, make in (
    (ELEMENTWISE, _elementwise),
    (COMPARISONS, _comparison),
    (REDUCTIONS, _reduction),
):
    TRANSLATIONS |= {ours: make(theirs) for ours, theirs in table.items()}


@translates("onnx")
def _as_given(
    g: Graph, out: Tensor, name: str, inputs: Any, dtype: Any, shape: Any, attributes: str
) -> ir.Value:
    return g.op(name, *inputs, **json.loads(attributes))


@translates("onnx_lstm")
def _lstm(g: Graph, out: list[Tensor], *inputs: Any) -> Any:
    return g.ops("LSTM", 3, *inputs[:4], None, *inputs[4:], hidden_size=out[1].shape[2])


# Types and shapes.


@translates("alias", "contiguous", "detach", "dropout", "to")
def _cast(g: Graph, out: Tensor, x: Traced, *_: Any, **__: Any) -> ir.Value:
    return g.value(x, out.dtype)


@translates("flatten", "reshape", "squeeze", "unflatten", "unsqueeze", "view", "view_as")
def _reshape(g: Graph, out: Tensor, x: Traced | ir.Value, *_: Any) -> ir.Value:
    value, sizes = g.value(x), list(out.shape)
    if isinstance(x, Traced) and _same_shape(x, out):
        return value
    if (source := value.producer()) and source.op_type == "Reshape":
        value = g.value(source.inputs[0])
    # One unknown size is left to the operator, which saves computing it at run time.
    if unknown := [axis for axis, size in enumerate(sizes) if not is_fixed(size)]:
        sizes[unknown[-1]] = -1
    return g.op("Reshape", value, sizes)


@translates("expand", "expand_as")
def _expand(g: Graph, out: Tensor, x: Traced | Tensor, *_: Any) -> Any:
    return x if _same_shape(x, out) else g.op("Expand", x, out.shape)


@translates("repeat")
def _repeat(g: Graph, out: Tensor, x: Traced, times: list[Size]) -> Any:
    return x.value if _same_shape(x, out) else g.op("Tile", x, times)


@translates("new_zeros", "zeros_like", "zeros")
def _zeros(g: Graph, out: Tensor, *_: Any, **__: Any) -> Any:
    if is_fixed(*out.shape):
        return torch.zeros([int(size) for size in out.shape], dtype=out.dtype)
    return g.op("Expand", torch.zeros((), dtype=out.dtype), out.shape)


@translates("arange")
def _arange(g: Graph, out: Tensor, stop: Size, **_: Any) -> ir.Value:
    return g.op("Range", *(g.value(x, out.dtype) for x in (0, stop, 1)))


@translates("mT", "transpose")
def _transpose(g: Graph, out: Tensor, x: Traced, first: int = -2, second: int = -1) -> ir.Value:
    order = list(range(out.ndim))
    order[first], order[second] = order[second], order[first]
    return _permute(g, out, x, order)


@translates("permute")
def _permute(g: Graph, out: Tensor, x: Traced, order: list[int]) -> ir.Value:
    moved = [axis for axis in order if formula(x.like.shape[axis]) != 1]
    if moved == sorted(moved):
        return _reshape(g, out, x)
    return g.op("Transpose", x, perm=order)


@translates("slice")
def _slice(
    g: Graph, out: Tensor, x: Traced | Tensor, axis: int, start: Size | None = None,
    stop: Size | None = None,
) -> Any:  # fmt: skip
    start = 0 if start is None else start
    stop = END if stop is None or (is_fixed(stop) and stop > END) else stop
    return x if _same_shape(x, out) else g.op("Slice", x, [start], [stop], [axis])


@translates("flip")
def _flip(g: Graph, out: Tensor, x: Traced, axes: list[int]) -> ir.Value:
    (axis,) = axes
    return g.op("Slice", x, [-1], [-END], [axis], [-1])


@translates("select")
def _select(g: Graph, out: Tensor, x: Traced, axis: int, index: int) -> ir.Value:
    return g.op("Gather", x, index, axis=axis)


@translates("chunk", "split", "split_with_sizes")
def _split(g: Graph, out: list[Tensor], x: Traced, _: Any, axis: int = 0) -> Any:
    return g.ops("Split", len(out), x, [part.shape[axis] for part in out], axis=axis)


@translates("unbind")
def _unbind(g: Graph, out: list[Tensor], x: Traced, axis: int = 0) -> list[ir.Value]:
    return [_select(g, part, x, axis, index) for index, part in enumerate(out)]


@translates("cat")
def _cat(g: Graph, out: Tensor, parts: list[Any], axis: int = 0) -> ir.Value:
    values = [g.value(x, out.dtype) for x in parts]
    return g.op("Concat", *values, axis=axis) if values[1:] else values[0]


@translates("stack")
def _stack(g: Graph, out: Tensor, parts: list[Any], axis: int = 0) -> ir.Value:
    return _cat(g, out, [g.op("Unsqueeze", x, [axis]) for x in parts], axis)


@translates("pad")
def _pad(
    g: Graph, out: Tensor, x: Traced, pads: list[Size], mode: str = "constant",
    value: float | None = None,
) -> ir.Value:  # fmt: skip
    pads = [*pads, *[0] * (2 * out.ndim - len(pads))]
    fill = None if value is None else g.value(value, out.dtype)
    return g.op("Pad", x, pads[-2::-2] + pads[::-2], fill, mode=mode)


# Lookups.


@translates("embedding")
def _embedding(g: Graph, out: Tensor, table: Tensor, index: Traced) -> ir.Value:
    return g.op("Gather", table, index)


@translates("gather")
def _gather(g: Graph, out: Tensor, x: Traced, axis: int, index: Traced) -> ir.Value:
    return g.op("GatherElements", x, index, axis=axis)


@translates("topk")
def _top_k(g: Graph, out: list[Tensor], x: Traced, count: int) -> Any:
    return g.ops("TopK", 2, x, [count])


@translates("where")
def _where(g: Graph, out: Tensor, condition: Traced, *choices: Any) -> ir.Value:
    return g.op("Where", condition, *(g.value(x, out.dtype) for x in choices))


# Arithmetic.


@translates("rsub")
def _subtracted_from(g: Graph, out: Tensor, x: Traced, other: Any) -> ir.Value:
    return TRANSLATIONS["sub"](g, out, other, x)


@translates("square")
def _square(g: Graph, out: Tensor, x: Traced) -> ir.Value:
    return g.op("Mul", x, x)


@translates("pow")
def _power(g: Graph, out: Tensor, x: Traced, exponent: int) -> ir.Value:
    return g.op("Mul", x, _power(g, out, x, exponent - 1)) if exponent > 1 else x.value


@translates("leaky_relu")
def _leaky_relu(g: Graph, out: Tensor, x: Traced, slope: float) -> ir.Value:
    return g.op("LeakyRelu", x, alpha=slope)


@translates("floor_divide")
def _floor_divide(g: Graph, out: Tensor, x: Traced, by: Size) -> ir.Value:
    divisor = g.value(by, out.dtype)
    return g.op("Div", g.op("Sub", x, g.op("Mod", x, divisor)), divisor)


@translates("clamp")
def _clamp(g: Graph, out: Tensor, x: Traced, low: Any = None, high: Any = None) -> ir.Value:
    bounds = [None if bound is None else g.value(bound, out.dtype) for bound in (low, high)]
    return g.op("Clip", x, *bounds)


@translates("silu")
def _silu(g: Graph, out: Tensor, x: Traced) -> ir.Value:
    return g.op("Mul", x, g.op("Sigmoid", x))


@translates("glu")
def _glu(g: Graph, out: Tensor, x: Traced) -> ir.Value:
    kept, gate = _split(g, [out, out], x, None, -1)
    return g.op("Mul", kept, g.op("Sigmoid", gate))


@translates("softmax")
def _softmax(g: Graph, out: Tensor, x: Traced, axis: int) -> ir.Value:
    return g.op("Softmax", x, axis=axis)


# Layers.


@translates("linear")
def _linear(g: Graph, out: Tensor, x: Traced, weight: Tensor, bias: Tensor) -> ir.Value:
    return g.op("Add", g.op("MatMul", x, weight.T), bias)


@translates("layer_norm")
def _layer_norm(
    g: Graph, out: Tensor, x: Traced, shape: list[int], weight: Tensor, bias: Tensor,
    epsilon: float = 1e-5, *_: Any,
) -> ir.Value:  # fmt: skip
    return g.op("LayerNormalization", x, weight, bias, axis=-len(shape), epsilon=epsilon)


@translates("conv1d", "conv2d")
def _conv(
    g: Graph, out: Tensor, x: Traced, weight: Tensor, bias: Tensor | None = None,
    stride: Any = None, padding: Any = None, dilation: Any = None, groups: int = 1,
) -> ir.Value:  # fmt: skip
    ones = [1] * (weight.ndim - 2)
    pads = 2 * list(padding or [0] * len(ones))
    geometry = {"strides": stride or ones, "pads": pads, "dilations": dilation or ones}
    return g.op("Conv", x, weight, bias, group=groups, **geometry)


@translates("conv_transpose1d")
def _conv_transpose(
    g: Graph, out: Tensor, x: Traced, weight: Tensor, bias: Tensor, stride: list[int],
    padding: Any = (0,),
) -> ir.Value:  # fmt: skip
    return g.op("ConvTranspose", x, weight, bias, strides=stride, pads=2 * list(padding))


@translates("scaled_dot_product_attention")
def _attention(
    g: Graph, out: Tensor, query: Traced, key: Traced, value: Traced, bias: Traced
) -> ir.Value:
    if g.opset >= FIRST_OPSET_WITH_ATTENTION:
        return g.op("Attention", query, key, value, bias)
    scaled = g.op("Mul", query, g.value(query.like.shape[3] ** -0.5, out.dtype))
    scores = g.op("Add", g.op("MatMul", scaled, g.op("Transpose", key, perm=[0, 1, 3, 2])), bias)
    return g.op("MatMul", g.op("Softmax", scores, axis=3), value)
