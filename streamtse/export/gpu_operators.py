"""The forms that a GPU wants: explicit types, no loops, and reductions that fill the card."""

import torch
from torch import Tensor, nn

from streamtse.calibration.int8 import SMALLEST_SCALE, SYMMETRIC_LIMIT, quantise
from streamtse.export.operators import operator, tensor_scatter
from streamtse.model.ring import CachedAttention


class Typed(nn.Module):
    """Runs a layer in one type. TensorRT 11 takes its precision from the graph alone."""

    def __init__(self, layer: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.layer, self.dtype = layer.to(dtype), dtype

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x.to(self.dtype))


class QuantisedLinear(nn.Module):
    """Symmetric Q/DQ, which TensorRT fuses into an INT8 product."""

    matrix: Tensor
    scale: Tensor
    input_scale: Tensor
    zero: Tensor
    bias: Tensor

    def __init__(self, linear: nn.Linear, input_peak: float) -> None:
        super().__init__()
        matrix, scale = quantise(linear.weight.T, 0, SYMMETRIC_LIMIT)
        input_scale = input_peak / SYMMETRIC_LIMIT + SMALLEST_SCALE
        self.register_buffer("matrix", matrix.contiguous())
        self.register_buffer("scale", scale[0])
        self.register_buffer("input_scale", torch.tensor(input_scale))
        self.register_buffer("zero", torch.zeros((), dtype=torch.int8))
        self.register_buffer("bias", linear.bias.data)

    def forward(self, x: Tensor) -> Tensor:
        grid, wide = (self.input_scale, self.zero), torch.float32
        x = operator("QuantizeLinear", (x.float(), *grid), torch.int8, x.shape)
        x = operator("DequantizeLinear", (x, *grid), wide, x.shape)
        inputs = (self.matrix, self.scale)
        matrix = operator("DequantizeLinear", inputs, wide, self.matrix.shape, axis=1)
        return (x @ matrix + self.bias).half()


class UnrolledLstm(nn.Module):
    """One layer, [time, slots, width] in and out. A loop in an engine can block graph capture."""

    weights: Tensor
    recurrent: Tensor
    bias: Tensor

    def __init__(self, weights: Tensor, recurrent: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.register_buffer("weights", weights.T.contiguous())
        self.register_buffer("recurrent", recurrent.T.contiguous())
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        outputs: list[Tensor] = []
        cell: Tensor | None = None
        for gates in (x @ self.weights + self.bias).unbind():
            # The cell stays FP32, because its errors add up over time.
            gates = (gates + outputs[-1] @ self.recurrent if outputs else gates).float()
            admit, forget, new, emit = gates.chunk(4, 1)
            added = admit.sigmoid() * new.tanh()
            cell = added if cell is None else forget.sigmoid() * cell + added
            outputs.append((emit.sigmoid() * cell.tanh()).to(x.dtype))
        return torch.stack(outputs)


class WideTimeNorm(nn.Module):
    """GroupNorm with one group, in FP32, reduced by channel first so that many blocks share it."""

    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        x = x - x.mean(2, keepdim=True).mean(1, keepdim=True)
        variance = (x * x).mean(2, keepdim=True).mean(1, keepdim=True)
        scale = self.norm.weight[:, None] / (variance + self.norm.eps).sqrt()
        return x * scale + self.norm.bias[:, None]


class FusedAttention(CachedAttention):
    """Opset 24: TensorRT's in-place cache update, and its fused attention."""

    fixed_rows, query_parts = True, 1

    def write(self, part: str, cache: Tensor, new: Tensor, start: Tensor) -> Tensor:
        return tensor_scatter(cache, new, start, axis=2)


class ScatteredAttention(CachedAttention):
    """Opset 20, which has neither."""

    fixed_rows, query_parts = True, 1

    def write(self, part: str, cache: Tensor, new: Tensor, start: Tensor) -> Tensor:
        inputs = (cache, self.rows(new, start), new)
        return operator("ScatterElements", inputs, cache.dtype, cache.shape, axis=2)
