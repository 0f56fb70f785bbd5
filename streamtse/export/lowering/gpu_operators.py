"""Modules for a GPU export: explicit types, no loops, and reductions that run in parallel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from streamtse.calibration.int8 import SMALLEST_SCALE, SYMMETRIC_LIMIT, quantise
from streamtse.export.lowering.operators import onnx_node, tensor_scatter
from streamtse.model.cache.layout import AttentionMask
from streamtse.model.cache.ring import CachedAttention, Tensors
from streamtse.model.layers.stack import Heads


class WithDtype(nn.Module):
    """Runs a layer in `dtype`, since TensorRT 11 takes its precision from the graph alone."""

    def __init__(self, layer: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.layer, self.dtype = layer.to(dtype), dtype

    def forward(self, x: Tensor) -> Any:
        return self.layer(x.to(self.dtype))


class QuantisedLinear(nn.Module):
    """A linear layer with symmetric Q/DQ nodes, which TensorRT fuses into an INT8 product.

    It maps [..., inputs] to [..., outputs] in FP16. With no `input_peak`, only the weights are
    quantised.
    """

    matrix: Tensor
    scale: Tensor
    input_scale: Tensor
    zero: Tensor
    bias: Tensor

    def __init__(self, linear: nn.Linear, input_peak: float | None) -> None:
        super().__init__()
        matrix, scale = quantise(linear.weight.T, 0, SYMMETRIC_LIMIT)
        self.weight_only = input_peak is None
        input_scale = (input_peak or 0) / SYMMETRIC_LIMIT + SMALLEST_SCALE
        self.register_buffer("matrix", matrix.contiguous())
        self.register_buffer("scale", scale[0])
        self.register_buffer("input_scale", torch.tensor(input_scale))
        self.register_buffer("zero", torch.zeros((), dtype=torch.int8))
        self.register_buffer("bias", linear.bias.data)

    def forward(self, x: Tensor) -> Tensor:
        if self.weight_only:
            inputs = (self.matrix, self.scale.half())
            matrix = onnx_node("DequantizeLinear", inputs, torch.float16, self.matrix.shape, axis=1)
            return x.half() @ matrix + self.bias.half()
        quantisation = (self.input_scale, self.zero)
        x = onnx_node("QuantizeLinear", (x.float(), *quantisation), torch.int8, x.shape)
        x = onnx_node("DequantizeLinear", (x, *quantisation), torch.float32, x.shape)
        inputs = (self.matrix, self.scale)
        matrix = onnx_node("DequantizeLinear", inputs, torch.float32, self.matrix.shape, axis=1)
        return (x @ matrix + self.bias).half()


class UnrolledLstm(nn.Module):
    """One LSTM layer with no loop, since a loop in an engine can block CUDA graph capture.

    It maps [time, batch, inputs] to [time, batch, width].
    """

    weights: Tensor
    recurrent: Tensor
    bias: Tensor

    def __init__(self, weights: Tensor, recurrent: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.register_buffer("weights", weights.T.contiguous())
        self.register_buffer("recurrent", recurrent.T.contiguous())
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        hidden, cell = None, None
        outputs = []
        for gates in (x @ self.weights + self.bias).unbind():
            # The cell stays FP32, because its errors add up over time.
            gates = (gates if hidden is None else gates + hidden @ self.recurrent).float()
            input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
            added = input_gate.sigmoid() * candidate.tanh()
            cell = added if cell is None else forget_gate.sigmoid() * cell + added
            outputs.append(hidden := (output_gate.sigmoid() * cell.tanh()).to(x.dtype))
        return torch.stack(outputs)


class Float32GroupNorm(nn.Module):
    """GroupNorm of [slots, channels, time] in FP32.

    It reduces each channel first, so that many thread blocks share the work.
    """

    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        x = x - self._mean(x)
        scale = self.norm.weight[:, None] / (self._mean(x * x) + self.norm.eps).sqrt()
        return x * scale + self.norm.bias[:, None]

    def _mean(self, x: Tensor) -> Tensor:
        """There is one group, or one for each channel."""
        x = x.mean(2, keepdim=True)
        return x.mean(1, keepdim=True) if self.norm.num_groups == 1 else x


class FusedAttention(CachedAttention):
    """Attention for opset 24, with TensorRT's in-place KV cache update and its fused kernel."""

    fixed_rows, query_parts = True, 1

    def write(self, part: str, cache: Tensor, new: Tensor, start: Tensor) -> Tensor:
        return tensor_scatter(cache, new, start, axis=2)

    def forward(self, heads: Heads, cache: Tensors, mask: AttentionMask) -> Tensor:
        query = heads.position_query
        one_query = statically_known_true(query.shape[0] * query.shape[2] == 1)
        static_table = isinstance(cache["table"].shape[-1], int)
        if not (one_query and static_table):
            return super().forward(heads, cache, mask)
        # For one query, gathering from the table before the product, and not from the scores after
        # it, lets TensorRT fuse two layers.
        table = cache["table"].flatten(0, -3).mT.contiguous()
        shape = (len(table), mask.distance.shape[3], table.shape[2])
        rows = onnx_node("Gather", (table, mask.distance.flatten()), table.dtype, shape, axis=1)
        bias = (rows * query[0]).sum(2, dtype=torch.float32)[None, :, None]
        bias = (bias if mask.additive is None else bias + mask.additive).to(query.dtype)
        return F.scaled_dot_product_attention(
            heads.content_query, cache["key"], cache["value"], bias
        )


class ScatteredAttention(CachedAttention):
    """Attention for opset 20, which has no in-place update and so copies the KV cache."""

    fixed_rows, query_parts = True, 1

    def write(self, part: str, cache: Tensor, new: Tensor, start: Tensor) -> Tensor:
        return ScatteredWrite.forward(cache, new, start)


class ScatteredWrite(nn.Module):
    """Writes rows of a KV cache [slots, heads, rows, head_width] into a copy of it."""

    @staticmethod
    def forward(cache: Tensor, new: Tensor, start: Tensor) -> Tensor:
        inputs = (cache, CachedAttention.rows(new, start), new)
        return onnx_node("ScatterElements", inputs, cache.dtype, cache.shape, axis=2)
