"""The pre-norm Transformer stack, with relative positions, that the token models are built from.

It serves as the encoder, as the semantic extraction language model (SELM), which generates tokens,
and as the acoustic refinement language model (ARLM), which turns them into latents.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.errors import SettingError
from streamtse.model.cache.layout import AttentionMask

# The usual values of `keep`: outputs for every position, or only for the last.
EVERY, LAST = slice(None), slice(-1, None)
NORM_EPS = 1e-12


@dataclass(frozen=True)
class StackConfig:
    """The sizes of a `Stack`."""

    width: int
    heads: int
    feed_forward: int
    layers: int
    conv_kernel: int = 0  # the Conformer's causal convolution module; 0 leaves it out

    def __post_init__(self) -> None:
        if self.heads < 1 or self.width % self.heads or self.conv_kernel == 1:
            raise SettingError("heads must divide width, and conv_kernel cannot be 1")


def sinusoids(positions: range, width: int, device: torch.device | None = None) -> Tensor:
    """Return sinusoidal position encodings [positions, width], sines and cosines interleaved.

    The angles are computed in FP64, because FP32 would lose the phase of distant positions.
    """
    position = torch.arange(positions.start, positions.stop, dtype=torch.float64, device=device)
    rate = 10_000.0 ** (-torch.arange(0, width, 2, dtype=torch.float64, device=device) / width)
    angle = position[:, None] * rate
    return torch.stack([angle.sin(), angle.cos()], -1).flatten(1).float()


class Heads(NamedTuple):
    """One layer's queries, keys and values, each [slots, heads, positions, head_width]."""

    content_query: Tensor
    position_query: Tensor
    key: Tensor
    value: Tensor


class Memory(Protocol):
    """Gives a stack the positions before its input, from a sequence's prefix or a KV cache."""

    def attend(self, layer: int, attention: "Attention", heads: Heads, queries: slice) -> Tensor:
        """Store the new keys and values, and attend from the positions in `queries`.

        The result is [slots, heads, queries, head_width].
        """

    def with_history(self, layer: int, x: Tensor, length: int) -> Tensor:
        """Prepend the previous `length` positions to a convolution's input.

        `x` is [slots, positions, width].
        """


def position_bias(position_query: Tensor, table: Tensor, mask: AttentionMask) -> Tensor:
    """Return Transformer-XL's position scores plus the mask, [slots, heads, queries, keys].

    `table` is [heads, head_width, distances], from `Attention.position_table`.
    """
    index = mask.distance.expand(*position_query.shape[:3], -1)
    bias = (position_query @ table).gather(3, index)
    return bias if mask.additive is None else bias + mask.additive.to(bias.dtype)


def relative_attention(heads: Heads, table: Tensor, mask: AttentionMask) -> Tensor:
    """Attend with relative positions, giving [slots, heads, queries, head_width]."""
    bias = position_bias(heads.position_query, table, mask)
    return F.scaled_dot_product_attention(heads.content_query, heads.key, heads.value, bias)


class Attention(nn.Module):
    """Multi-head self-attention with Transformer-XL's relative positions."""

    def __init__(self, config: StackConfig) -> None:
        super().__init__()
        self.heads, self.head_width = config.heads, config.width // config.heads
        self.dtype = torch.float32  # of queries, keys and values; an export may set FP16
        self.query_key_value = nn.Linear(config.width, 3 * config.width)
        self.position = nn.Linear(config.width, config.width, bias=False)
        self.content_bias = nn.Parameter(0.1 * torch.randn(self.heads, self.head_width))
        self.position_bias = nn.Parameter(0.1 * torch.randn(self.heads, self.head_width))
        self.output = nn.Linear(config.width, config.width)

    def position_table(self, distances: range) -> Tensor:
        """Return each head's scaled key for each distance, [heads, head_width, distances]."""
        weight = self.position.weight
        table = weight @ sinusoids(distances, weight.shape[1], weight.device).T
        return (table / math.sqrt(self.head_width)).unflatten(0, (self.heads, -1)).to(self.dtype)

    def forward(self, x: Tensor, memory: Memory, layer: int, keep: slice) -> Tensor:
        """Map [slots, positions, width] to the outputs [slots, kept, width] at `keep`."""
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
    """The Conformer's convolution module, reading only the current and earlier positions."""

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
        """Map [slots, positions, width] to the same shape."""
        x = memory.with_history(layer, F.glu(self.gated(self.norm(x))), self.history)
        return self.output(F.silu(self.depthwise(x.transpose(1, 2)).transpose(1, 2)))


class Layer(nn.Module):
    """One residual layer: attention, an optional convolution module, and a feed-forward network."""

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
        """Map [slots, positions, width] to the outputs [slots, kept, width] at `keep`."""
        # A convolution reads its neighbours, so positions can be dropped only after it.
        queries = EVERY if self.convolution else keep
        x = x[:, queries] + self.attention(self.attention_norm(x), memory, layer, queries)
        if self.convolution:
            x = (x + self.convolution(x, memory, layer))[:, keep]
        return x + self.contract(self.activation(self.expand(self.feed_forward_norm(x))))


class Stack(nn.Module):
    """An input layer, attention layers and an output projection.

    With `relu`, as in the SELM, the input layer and the feed-forward networks use ReLU. Otherwise
    the input layer has no activation, and the feed-forward networks use SiLU.
    """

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
        """Return the layers as a typed list."""
        return cast(list[Layer], list(self.layers))

    def embed(self, x: Tensor) -> Tensor:
        """Apply the input layer, from [slots, positions, inputs] to [slots, positions, width]."""
        return self.input_activation(self.input_norm(self.input(x))) * math.sqrt(self.config.width)

    def embedding_constants(self, entries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Precompute the input layer for the decode kernels, from `entries` [books, size, inputs].

        Return the projected entries [books, size, width], whose sum over the codebooks includes the
        bias once, and the input norm's gain and shift [width], with the input's scale folded in.
        """
        norm, scale = self.input_norm, math.sqrt(self.config.width)
        projected = entries @ self.input.weight.T + self.input.bias / len(entries)
        return projected, norm.weight * scale, norm.bias * scale

    def forward(self, x: Tensor, memory: Memory, keep: slice = EVERY) -> Tensor:
        """Map [slots, positions, inputs] to FP32 outputs [slots, kept, outputs] at `keep`."""
        x = self.embed(x)
        for index, layer in enumerate(self.layers):
            x = layer(x, memory, index, keep if index == len(self.layers) - 1 else EVERY)
        return self.output(self.output_norm(x)).float()
