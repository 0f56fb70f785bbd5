"""Modules that trace to the ONNX operators we want. They are for tracing only, not for running."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.model.layout import View
from streamtse.model.ring import CachedAttention, Tensors
from streamtse.model.stack import Heads, position_bias

LstmState = tuple[Tensor, Tensor]  # hidden and cell, each [1, batch, width]


@torch.library.custom_op("streamtse::onnx", mutates_args=())
def _onnx(
    name: str, inputs: Sequence[Tensor | None], dtype: torch.dtype, shape: Sequence[int],
    attributes: str,
) -> Tensor:  # fmt: skip
    raise NotImplementedError(f"{name} can be traced, but not run.")


_onnx.register_fake(lambda name, inputs, dtype, shape, attributes: torch.empty(shape, dtype=dtype))


@torch.library.custom_op("streamtse::onnx_lstm", mutates_args=())
def _onnx_lstm(
    x: Tensor, weights: Tensor, recurrent: Tensor, bias: Tensor, hidden: Tensor, cell: Tensor
) -> list[Tensor]:
    raise NotImplementedError("ONNX's LSTM can be traced, but not run.")


_onnx_lstm.register_fake(
    lambda x, weights, recurrent, bias, hidden, cell: [
        x.new_empty(x.shape[0], *hidden.shape),
        torch.empty_like(hidden),
        torch.empty_like(cell),
    ]
)


def operator(
    name: str, inputs: Sequence[Tensor | None], dtype: torch.dtype, shape: Sequence[int],
    **attributes: Any,
) -> Tensor:  # fmt: skip
    return _onnx(name, list(inputs), dtype, list(shape), json.dumps(attributes))


def tensor_scatter(cache: Tensor, new: Tensor, start: Tensor, axis: int) -> Tensor:
    return operator("TensorScatter", (cache, new, start), cache.dtype, cache.shape, axis=axis)


def swap(root: nn.Module, kind: type[Any], lower: Callable[[Any], nn.Module]) -> None:
    """Replace each module of this kind under `root` by its lowered form."""
    for parent in list(root.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, kind):
                setattr(parent, name, lower(child))


class Elu(nn.Module):
    """TensorRT-RTX cannot build Elu after an LSTM, and ONNX Runtime's is slower than this."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.maximum(x, x.clamp(max=0).exp() - 1)


class TimeNorm(nn.Module):
    """GroupNorm. ONNX's own expands to twice as many passes over the signal."""

    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        groups = self.norm.num_groups
        flat = x.reshape(len(x), groups, -1)
        inputs = (flat, torch.ones(groups), torch.zeros(groups))
        flat = operator("InstanceNormalization", inputs, x.dtype, flat.shape, epsilon=self.norm.eps)
        return flat.view_as(x) * self.norm.weight[:, None] + self.norm.bias[:, None]


class InPlaceAttention(CachedAttention):
    def write(self, part: str, cache: Tensor, new: Tensor, start: Tensor) -> Tensor:
        return tensor_scatter(cache, new, start, axis=2)

    def forward(self, heads: Heads, cache: Tensors, view: View) -> Tensor:
        query = heads.content_query * heads.content_query.shape[3] ** -0.5
        scores = query @ cache["key"].mT + position_bias(heads.position_query, cache["table"], view)
        return scores.softmax(3) @ cache["value"]


class FusedLstm(nn.Module):
    """One layer as ONNX's LSTM operator. [time, slots, width] in and out."""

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

    def forward(self, x: Tensor, state: LstmState | None) -> tuple[Tensor, LstmState]:
        zeros = x.new_zeros(1, x.shape[1], self.recurrent.shape[2])
        hidden, cell = (part.to(x.dtype) for part in state or (zeros, zeros))
        y, hidden, cell = _onnx_lstm(x, self.weights, self.recurrent, self.bias, hidden, cell)
        return y.squeeze(1), (hidden, cell)


class LoweredLstm(nn.Module):
    """Stands in for an `nn.LSTM`, with `layer` made from each layer's weights.

    Only an LSTM of one layer can be given a state, and the last layer's state is returned.
    """

    def __init__(self, lstm: nn.LSTM, layer: Callable[[Tensor, Tensor, Tensor], nn.Module]) -> None:
        super().__init__()
        weights: Any = lstm.all_weights
        self.time_axis = int(lstm.batch_first)
        self.layers = nn.ModuleList(layer(w.data, r.data, a + b) for w, r, a, b in weights)

    def forward(self, x: Tensor, state: LstmState | None = None) -> tuple[Tensor, LstmState]:
        x = x.transpose(0, self.time_axis)
        for layer in self.layers:
            x, after = layer(x, state)
        return x.transpose(0, self.time_axis), after
