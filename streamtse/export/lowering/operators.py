"""Modules that export as chosen ONNX operators. PyTorch can trace them, but not run them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.model.cache.layout import AttentionMask
from streamtse.model.cache.ring import CachedAttention, Tensors
from streamtse.model.layers.stack import Heads, position_bias


def onnx_node(
    op_type: str,
    inputs: Sequence[Tensor | None],
    dtype: torch.dtype,
    shape: Sequence[int],
    **attributes: Any,
) -> Tensor:
    """Emit one ONNX node, whose output has this type and shape. `op_type` may be `domain::name`."""
    # PyTorch's symbolic operator answers on the CPU, whatever the device of its inputs.
    if any(x is not None and x.is_meta for x in inputs):
        return torch.empty(shape, dtype=dtype, device="meta")
    version = 1 if "::" in op_type else None
    return torch.onnx.ops.symbolic(
        op_type, inputs, attributes, dtype=dtype, shape=shape, version=version
    )


def tensor_scatter(cache: Tensor, new: Tensor, start: Tensor, axis: int) -> Tensor:
    """Write `new` into `cache` along `axis` from `start` [slots] on, in place at run time."""
    return onnx_node("TensorScatter", (cache, new, start), cache.dtype, cache.shape, axis=axis)


def replace_modules(root: nn.Module, kind: type[Any], lower: Callable[[Any], nn.Module]) -> None:
    """Replace each module of this kind under `root` by its lowered form."""
    for parent in list(root.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, kind):
                setattr(parent, name, lower(child))


class Elu(nn.Module):
    """ELU from simpler operators.

    TensorRT-RTX cannot build Elu after an LSTM, and ONNX Runtime's Elu is slower than this.
    """

    def forward(self, x: Tensor) -> Tensor:
        return torch.maximum(x, x.clamp(max=0).exp() - 1)


class GroupNorm(nn.Module):
    """GroupNorm of [slots, channels, time]. ONNX's own makes twice as many passes over it."""

    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        groups = self.norm.num_groups
        flat = x.reshape(x.shape[0], groups, -1)
        inputs = (flat, torch.ones(groups), torch.zeros(groups))
        flat = onnx_node(
            "InstanceNormalization", inputs, x.dtype, flat.shape, epsilon=self.norm.eps
        )
        return flat.view_as(x) * self.norm.weight[:, None] + self.norm.bias[:, None]


class InPlaceAttention(CachedAttention):
    """FP32 attention for the CPU, over a KV cache [slots, heads, positions, head_width]."""

    def write(self, part: str, cache: Tensor, new: Tensor, start: Tensor) -> Tensor:
        return tensor_scatter(cache, new, start, axis=2)

    def forward(self, heads: Heads, cache: Tensors, mask: AttentionMask) -> Tensor:
        query = heads.content_query * heads.content_query.shape[3] ** -0.5
        scores = query @ cache["key"].mT + position_bias(heads.position_query, cache["table"], mask)
        return scores.softmax(3) @ cache["value"]


class OnnxLstm(nn.Module):
    """One layer as ONNX's LSTM operator, from [time, batch, inputs] to [time, batch, width]."""

    weights: Tensor
    recurrent: Tensor
    bias: Tensor

    def __init__(self, weights: Tensor, recurrent: Tensor, bias: Tensor) -> None:
        super().__init__()
        # PyTorch's gates are input, forget, cell, output. ONNX has output second.
        weights, recurrent, bias = (
            x.unflatten(0, (4, -1))[[0, 3, 1, 2]].flatten(0, 1)[None]
            for x in (weights, recurrent, bias)
        )
        self.register_buffer("weights", weights)
        self.register_buffer("recurrent", recurrent)
        self.register_buffer("bias", F.pad(bias, (0, bias.shape[1])))

    def forward(self, x: Tensor) -> Tensor:
        inputs, width = (x, self.weights, self.recurrent, self.bias), self.recurrent.shape[2]
        shape = (x.shape[0], 1, x.shape[1], width)  # the 1 counts directions
        return onnx_node("LSTM", inputs, x.dtype, shape, hidden_size=width).squeeze(1)


class LoweredLstm(nn.Module):
    """Stands in for an `nn.LSTM`, with a `layer` made from each of its layers' weights.

    It starts from zeros, and returns None in place of the final state, which no model reads.
    """

    def __init__(self, lstm: nn.LSTM, layer: Callable[[Tensor, Tensor, Tensor], nn.Module]) -> None:
        super().__init__()
        parameters: Any = lstm.all_weights
        self.time_axis = int(lstm.batch_first)
        self.layers = nn.ModuleList(
            layer(weights.data, recurrent.data, input_bias + recurrent_bias)
            for weights, recurrent, input_bias, recurrent_bias in parameters
        )

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        x = x.transpose(0, self.time_axis)
        for layer in self.layers:
            x = layer(x)
        return x.transpose(0, self.time_axis), None
