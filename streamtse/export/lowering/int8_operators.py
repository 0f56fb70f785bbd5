"""ONNX Runtime's INT8 operators for the CPU, as modules for tracing.

Weights have a scale for each output. An activation's scale is found at run time, and never spans
two streams: a batched step has one for each row, and every other graph has a single slot.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from streamtse.calibration.int8 import SMALLEST_SCALE, quantise
from streamtse.export.lowering.operators import onnx_node, tensor_scatter
from streamtse.model.cache.layout import MASKED, AttentionMask
from streamtse.model.cache.ring import CachedAttention, Tensors
from streamtse.model.layers.stack import Attention, Heads

ZERO_POINT = 128  # of activations, which are unsigned


def int8_matmul(x: Tensor, matrix: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply FP32 `x` [..., rows, inputs] by INT8 `matrix` [..., inputs, outputs].

    `x` is quantised at run time. `scale` and `bias` have one value for each output.
    """
    inputs = [x, matrix, scale] + ([] if bias is None else [None, bias])
    shape = (*x.shape[:-1], matrix.shape[-1])
    return onnx_node("com.microsoft::DynamicQuantizeMatMul", inputs, x.dtype, shape)


class Int8Linear(nn.Module):
    """A linear layer with INT8 weights, from [slots, ..., inputs] to [slots, ..., outputs]."""

    matrix: Tensor
    scale: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        matrix, scale = quantise(weight.detach().T, 0)
        self.register_buffer("matrix", matrix.contiguous())
        self.register_buffer("scale", scale[0])
        self.register_buffer("bias", bias.detach())

    def forward(self, x: Tensor) -> Tensor:
        if statically_known_true(x.shape[0] == 1):
            return int8_matmul(x, self.matrix, self.scale, self.bias)
        return (
            _QuantisedRow(x).matmul(self.matrix, self.scale, _zero_point_offset(self.matrix))
            + self.bias
        )


class Int8Attention(CachedAttention):
    """Attention with INT8 keys and position table, since a decode step is bound by reading them.

    Keys are stored as [slots, heads, head_width, positions]. Values stay FP32: an INT8 product
    would need quantised attention weights, which drops the many small weights of a long context.
    """

    table_scale: Tensor
    table_offset: Tensor
    mask_bias: Tensor
    step_bias: Tensor
    table_parts = ("table", "table_scale", "table_offset", "step_bias")

    def __init__(self, attention: Attention, distances: range) -> None:
        super().__init__(attention, distances)
        # Masked keys look up one extra distance, which saves a pass to add the mask.
        table = F.pad(self.table, (0, 1))
        mask_bias = F.pad(torch.zeros(len(distances)), (0, 1), value=MASKED)
        # The two queries differ by a constant, so a step need only quantise one.
        difference = (attention.position_bias - attention.content_bias).detach()[:, None]
        matrix, scale = quantise(table, 1)
        self.register_buffer("table", matrix)
        self.register_buffer("table_scale", scale)
        self.register_buffer("table_offset", _zero_point_offset(matrix))
        self.register_buffer("mask_bias", mask_bias)
        self.register_buffer("step_bias", difference @ table)

    def pack(self, key: Tensor, value: Tensor) -> Tensors:
        matrix, scale = quantise(key.mT, 2)
        scale = scale * key.shape[3] ** -0.5
        return {
            "key": matrix,
            "key_scale": scale,
            "key_offset": _zero_point_offset(matrix),
            "value": value,
        }

    @staticmethod
    def row_axis(part: str) -> int:
        return 2 if part == "value" else 3

    def write(self, part: str, cache: Tensor, new: Tensor, start: Tensor) -> Tensor:
        return tensor_scatter(cache, new, start, self.row_axis(part))

    def tables(self, span: slice) -> Tensors:
        tables = {name: getattr(self, name)[..., span] for name in self.table_parts}
        return tables | {"step_bias": tables["step_bias"] + self._mask_bias_for(tables["table"])}

    def _mask_bias_for(self, table: Tensor) -> Tensor:
        return self.mask_bias[-table.shape[-1] :]

    def forward(self, heads: Heads, cache: Tensors, mask: AttentionMask) -> Tensor:
        table, scale = cache["table"], cache["table_scale"]
        if statically_known_true(heads.content_query.shape[2] == 1):
            row = _QuantisedRow(heads.content_query)
            scores = row.matmul(cache["key"], cache["key_scale"], cache["key_offset"])
            by_distance = row.matmul(table, scale, cache["table_offset"]) + cache["step_bias"]
        else:
            scores = int8_matmul(heads.content_query, cache["key"], cache["key_scale"])
            by_distance = int8_matmul(
                heads.position_query, table, scale, self._mask_bias_for(table)
            )
        index = mask.distance
        if mask.additive is not None:
            index = torch.where(mask.additive < 0, table.shape[-1] - 1, index)
        inputs = (by_distance, index.int().expand_as(scores))
        bias = onnx_node("GatherElements", inputs, scores.dtype, scores.shape, axis=3)
        return (scores + bias).softmax(3) @ cache["value"]


def _zero_point_offset(matrix: Tensor) -> Tensor:
    """The product of a row of ZERO_POINT with each column."""
    return matrix.int().sum(-2, keepdim=True, dtype=torch.int32) * ZERO_POINT


class _QuantisedRow:
    """Activations [..., 1, inputs], quantised with a scale for each row.

    ONNX Runtime repacks a matrix on every call, unless the product is of one row with no zero point
    and no scale. Applying those here is five times as fast.
    """

    def __init__(self, row: Tensor) -> None:
        self.scale = row.abs().amax(-1, keepdim=True) / (ZERO_POINT - 1) + SMALLEST_SCALE
        self.quantised = (row / self.scale + (ZERO_POINT + 0.5)).byte()

    def matmul(self, matrix: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
        """Multiply by INT8 `matrix` [..., inputs, outputs], giving FP32 [..., 1, outputs]."""
        shape = (*self.quantised.shape[:-1], matrix.shape[-1])
        product = onnx_node("MatMulInteger", (self.quantised, matrix), torch.int32, shape)
        return (product - offset).float() * scale * self.scale
