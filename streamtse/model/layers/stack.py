"""The pre-norm attention stack behind the encoder, SELM and ARLM."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.errors import SettingError
from streamtse.model.cache.layout import AttentionMask

EVERY, LAST = slice(None), slice(-1, None)
NORM_EPS = 1e-12


@dataclass(frozen=True)
class StackConfig:
    width: int
    heads: int
    feed_forward: int
    layers: int
    conv_kernel: int = 0  # the Conformer's causal convolution module; 0 leaves it out

    def __post_init__(self) -> None:
        if self.heads < 1 or self.width % self.heads or self.conv_kernel == 1:
            raise SettingError("heads must divide width, and conv_kernel cannot be 1")


def sinusoids(positions: range, width: int, device: torch.device | None = None) -> Tensor:
    """Interleaved sines and cosines, [positions, width]. In FP64, as far phases need it."""
    position = torch.arange(positions.start, positions.stop, dtype=torch.float64, device=device)
    rate = 10_000.0 ** (-torch.arange(0, width, 2, dtype=torch.float64, device=device) / width)
    angle = position[:, None] * rate
    return torch.stack([angle.sin(), angle.cos()], -1).flatten(1).float()


class Heads(NamedTuple):
    """One layer's projections of its input. [slots, heads, places, head_width]"""

    content_query: Tensor
    position_query: Tensor
    key: Tensor
    value: Tensor


class Memory(Protocol):
    """Supplies what came before the stack's input: a whole sequence's prefix, or a ring cache."""

    def attend(self, layer: int, attention: "Attention", heads: Heads, queries: slice) -> Tensor:
        """Take in the new keys and values, and attend from the places in `queries`."""

    def with_history(self, layer: int, x: Tensor, length: int) -> Tensor:
        """Return a convolution's input `x` with the `length` places before it in front."""


def position_bias(position_query: Tensor, table: Tensor, view: AttentionMask) -> Tensor:
    """Transformer-XL's score for each distance, plus the mask."""
    index = view.distance.expand(*position_query.shape[:3], -1)
    bias = (position_query @ table).gather(3, index)
    return bias if view.mask is None else bias + view.mask.to(bias.dtype)


def relative_attention(heads: Heads, table: Tensor, view: AttentionMask) -> Tensor:
    bias = position_bias(heads.position_query, table, view)
    return F.scaled_dot_product_attention(heads.content_query, heads.key, heads.value, bias)


class Attention(nn.Module):
    def __init__(self, config: StackConfig) -> None:
        super().__init__()
        self.heads, self.head_width = config.heads, config.width // config.heads
        self.dtype = torch.float32  # of queries, keys and values; an export may narrow it
        self.query_key_value = nn.Linear(config.width, 3 * config.width)
        self.position = nn.Linear(config.width, config.width, bias=False)
        self.content_bias = nn.Parameter(0.1 * torch.randn(self.heads, self.head_width))
        self.position_bias = nn.Parameter(0.1 * torch.randn(self.heads, self.head_width))
        self.output = nn.Linear(config.width, config.width)

    def position_table(self, distances: range) -> Tensor:
        """Each head's key for each distance, already scaled. [heads, head_width, distances]"""
        weight = self.position.weight
        table = weight @ sinusoids(distances, weight.shape[1], weight.device).T
        return (table / math.sqrt(self.head_width)).unflatten(0, (self.heads, -1)).to(self.dtype)

    def forward(self, x: Tensor, memory: Memory, layer: int, keep: slice) -> Tensor:
        heads = self.query_key_value(x).unflatten(2, (3 * self.heads, -1)).transpose(1, 2)
        query, key, value = heads.split(self.heads, 1)
        query = query[:, :, keep]
        content_query = query + self.content_bias[:, None].to(query.dtype)
        position_query = query + self.position_bias[:, None].to(query.dtype)
        attended = memory.attend(
            layer, self, Heads(content_query, position_query, key, value), keep
        )
        return self.output(attended.transpose(1, 2).flatten(2))


class CausalConvolution(nn.Module):
    def __init__(self, config: StackConfig) -> None:
        super().__init__()
        self.history = config.conv_kernel - 1
        self.norm = nn.LayerNorm(config.width, NORM_EPS)
        self.gated = nn.Linear(config.width, 2 * config.width)
        self.depthwise = nn.Conv1d(
            config.width, config.width, config.conv_kernel, groups=config.width
        )
        self.output = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor, memory: Memory, layer: int) -> Tensor:
        x = memory.with_history(layer, F.glu(self.gated(self.norm(x))), self.history)
        return self.output(F.silu(self.depthwise(x.transpose(1, 2)).transpose(1, 2)))


class Layer(nn.Module):
    def __init__(self, config: StackConfig, activation: nn.Module) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.width, NORM_EPS)
        self.attention = Attention(config)
        self.convolution = CausalConvolution(config) if config.conv_kernel else None
        self.feed_forward_norm = nn.LayerNorm(config.width, NORM_EPS)
        self.expand = nn.Linear(config.width, config.feed_forward)
        self.activation = activation
        self.contract = nn.Linear(config.feed_forward, config.width)

    def forward(self, x: Tensor, memory: Memory, layer: int, keep: slice) -> Tensor:
        # A convolution reads its neighbours, so unwanted places can be dropped only after it.
        queries = EVERY if self.convolution else keep
        x = x[:, queries] + self.attention(self.attention_norm(x), memory, layer, queries)
        if self.convolution:
            x = (x + self.convolution(x, memory, layer))[:, keep]
        return x + self.contract(self.activation(self.expand(self.feed_forward_norm(x))))


class Stack(nn.Module):
    """Input layer, attention layers and output projection. `relu` marks the language model."""

    def __init__(self, config: StackConfig, inputs: int, outputs: int, relu: bool = False) -> None:
        super().__init__()
        self.config = config
        self.input = nn.Linear(inputs, config.width)
        self.input_norm = nn.LayerNorm(config.width)
        # Cancels the input's scale of sqrt(width), which would drown out untrained layers.
        nn.init.constant_(self.input_norm.weight, config.width**-0.5)
        self.input_activation = nn.ReLU() if relu else nn.Identity()
        self.layers = nn.ModuleList(
            Layer(config, nn.ReLU() if relu else nn.SiLU()) for _ in range(config.layers)
        )
        self.output_norm = nn.LayerNorm(config.width, NORM_EPS)
        self.output = nn.Linear(config.width, outputs)

    def each_layer(self) -> list[Layer]:
        return cast(list[Layer], list(self.layers))

    def embed(self, x: Tensor) -> Tensor:
        return self.input_activation(self.input_norm(self.input(x))) * math.sqrt(self.config.width)

    def embedding_constants(self, entries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For kernels: [books, size, any] through the input layer, and its norm with the scale."""
        norm, scale = self.input_norm, math.sqrt(self.config.width)
        projected = entries @ self.input.weight.T + self.input.bias / len(entries)
        return projected, norm.weight * scale, norm.bias * scale

    def forward(self, x: Tensor, memory: Memory, keep: slice = EVERY) -> Tensor:
        """Map [slots, places, inputs] to the outputs at the places in `keep`, in FP32."""
        x = self.embed(x)
        for index, layer in enumerate(self.layers):
            x = layer(x, memory, index, keep if index == len(self.layers) - 1 else EVERY)
        return self.output(self.output_norm(x)).float()
