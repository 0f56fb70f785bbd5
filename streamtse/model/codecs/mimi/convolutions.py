"""Mimi's causal SEANet encoder and decoder.

Signals are [slots, channels, 1, time], because only two-dimensional convolutions can keep their
channels last in memory, which is the layout that a GPU's tensor cores read.
"""

import torch
from torch import Tensor, nn

from streamtse.model.codecs.mimi.past import Past, Shapes

STRIDES = (8, 6, 5, 4)  # in the decoder's order
OUTER_TAPS, INNER_TAPS = 7, 3


class CausalConv(nn.Module):
    """An optional ELU, and then a convolution that reads no later input.

    With `upsampling`, each step's outputs are spread over that many steps. That makes it a
    transposed convolution. With `residual`, `Convolutions` adds the previous layer's input.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        taps: int,
        stride: int = 1,
        upsampling: int = 1,
        elu: bool = True,
        residual: bool = False,
    ) -> None:
        super().__init__()
        self.inputs, self.history = inputs, taps - stride
        self.upsampling, self.residual = upsampling, residual
        self.activation = nn.ELU() if elu else None
        self.conv = nn.Conv2d(inputs, outputs * upsampling, (1, taps), (1, stride))

    def forward(self, x: Tensor, past: Past, name: str) -> Tensor:
        """Map [slots, inputs, 1, time] to [slots, outputs, 1, time * upsampling / stride]."""
        y = self.conv(
            past.prepend(name, self.activation(x) if self.activation else x, self.history)
        )
        if self.upsampling == 1:
            return y
        steps = y.permute(0, 2, 3, 1).reshape(y.shape[0], 1, y.shape[3] * self.upsampling, -1)
        return steps.permute(0, 3, 1, 2)


class Convolutions(nn.Module):
    """A chain of causal convolutions. `name` begins the names of its state."""

    def __init__(self, name: str, layers: list[CausalConv]) -> None:
        super().__init__()
        self.name, self.chain = name, layers
        self.layers = nn.ModuleList(layers)

    def state_shapes(self) -> Shapes:
        """The history that each layer keeps for one stream."""
        layers = enumerate(self.chain)
        return {f"{self.name}.{i}": (x.inputs, 1, x.history) for i, x in layers if x.history}

    @property
    def history_size(self) -> int:
        """The numbers in all of one stream's state."""
        return sum(layer.inputs * layer.history for layer in self.chain)

    def caches(self, slots: int) -> dict[str, Tensor]:
        """State that is updated in place. Only the CPU's kernel keeps its history so."""
        return {}

    def output_shape(self, time: int) -> tuple[int, int]:
        """The time steps and channels that so many steps of input become."""
        for layer in self.chain:
            time = time // layer.conv.stride[1] * layer.upsampling
        return time, self.chain[-1].conv.out_channels

    def forward(self, x: Tensor, past: Past) -> Tensor:
        """Map [slots, time, inputs] to FP32 [slots, time at the new rate, outputs]."""
        x = skipped = x[:, None].permute(0, 3, 1, 2)
        for index, layer in enumerate(self.chain):
            y = layer(x, past, f"{self.name}.{index}")
            x, skipped = y + skipped if layer.residual else y, x
        return x.permute(0, 2, 3, 1)[:, 0].to(torch.float32)


def _residual_block(width: int) -> list[CausalConv]:
    return [
        CausalConv(width, width // 2, INNER_TAPS),
        CausalConv(width // 2, width, 1, residual=True),
    ]


def encoder_layers(width: int, dimension: int) -> list[CausalConv]:
    """The layers from samples to frames of `dimension`. The first has `width` channels."""
    layers = [CausalConv(1, width, OUTER_TAPS, elu=False)]
    for stride in reversed(STRIDES):
        layers += [*_residual_block(width), CausalConv(width, 2 * width, 2 * stride, stride)]
        width *= 2
    return [*layers, CausalConv(width, dimension, INNER_TAPS)]


def decoder_layers(width: int, dimension: int) -> list[CausalConv]:
    """The layers from frames of `dimension` to samples. The last reads `width` channels."""
    width *= 2 ** len(STRIDES)
    layers = [CausalConv(dimension, width, OUTER_TAPS, elu=False)]
    for stride in STRIDES:
        layers += [CausalConv(width, width // 2, 2, upsampling=stride)]
        width //= 2
        layers += _residual_block(width)
    return [*layers, CausalConv(width, 1, INNER_TAPS)]
