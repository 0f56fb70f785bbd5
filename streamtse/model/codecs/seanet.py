"""FunCodec's SEANet encoder and decoder, with a GroupNorm over time after every convolution."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

STRIDES = (8, 5, 4, 2, 2)  # in the decoder's order


def reflect(x: Tensor, left: int, right: int) -> Tensor:
    """Pad the last axis by reflection. An input that is too short is first extended with zeros."""
    if left == right == 0:
        return x
    length = x.shape[-1]
    if statically_known_true(length > max(left, right)):
        return F.pad(x, (left, right), "reflect")
    zeros = cast(int, torch.sym_max(max(left, right) - length + 1, 0))
    return F.pad(F.pad(x, (0, zeros)), (left, right), "reflect")[..., : left + length + right]


class Conv(nn.Module):
    """A convolution with reflection padding, followed by a GroupNorm."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.stride, self.overhang = stride, kernel - stride
        self.conv = nn.Conv1d(inputs, outputs, kernel, stride)
        self.norm = nn.GroupNorm(1, outputs)

    def forward(self, x: Tensor) -> Tensor:
        """Map [slots, inputs, time] to [slots, outputs, ceil(time / stride)]."""
        right = self.overhang // 2
        to_stride = -x.shape[-1] % self.stride if self.stride > 1 else 0
        x = reflect(x, self.overhang - right, right + to_stride)
        return self.norm(self.conv(x))


class Upsample(nn.Module):
    """A transposed convolution, followed by a GroupNorm."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.kept = slice(stride - stride // 2, -(stride // 2))
        self.conv = nn.ConvTranspose1d(inputs, outputs, 2 * stride, stride)
        self.norm = nn.GroupNorm(1, outputs)

    def forward(self, x: Tensor) -> Tensor:
        """Map [slots, inputs, time] to [slots, outputs, time * stride]."""
        return self.norm(self.conv(x))[..., self.kept]


class Residual(nn.Module):
    """A bottleneck of two convolutions, added to a convolutional shortcut."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.shortcut = Conv(width, width, 1)
        self.block = nn.Sequential(
            nn.ELU(), Conv(width, width // 2, 3), nn.ELU(), Conv(width // 2, width, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        """Map [slots, width, time] to the same shape."""
        return self.shortcut(x) + self.block(x)


class Recurrent(nn.Module):
    """A two-layer LSTM with a residual connection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        """Map [slots, width, time] to the same shape."""
        return x + self.lstm(x.transpose(1, 2))[0].transpose(1, 2)


class SeanetEncoder(nn.Module):
    """Encodes audio to make training targets. It is not causal, and is never exported."""

    def __init__(self, width: int, dimension: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(Conv(1, width, 7))
        for stride in reversed(STRIDES):
            self.layers.extend(
                [Residual(width), nn.ELU(), Conv(width, 2 * width, 2 * stride, stride)]
            )
            width *= 2
        self.layers.extend([Recurrent(width), nn.ELU(), Conv(width, dimension, 7)])

    def forward(self, samples: Tensor) -> Tensor:
        """Encode [slots, samples], at any level, to latents [slots, frames, dimension]."""
        scale = 1e-8 + torch.sqrt(samples.square().mean(1, keepdim=True))
        return self.layers((samples / scale)[:, None]).transpose(1, 2)


class SeanetDecoder(nn.Module):
    """Decodes latents to audio. Its norms make the output of every call equally loud."""

    def __init__(self, width: int, dimension: int) -> None:
        super().__init__()
        width *= 2 ** len(STRIDES)
        self.layers = nn.Sequential(Conv(dimension, width, 7), Recurrent(width))
        for stride in STRIDES:
            self.layers.extend(
                [nn.ELU(), Upsample(width, width // 2, stride), Residual(width // 2)]
            )
            width //= 2
        self.layers.extend([nn.ELU(), Conv(width, 1, 7)])

    def forward(self, latents: Tensor) -> Tensor:
        """Decode latents [slots, frames, dimension] to [slots, samples]."""
        return self.layers(latents.transpose(1, 2))[:, 0]
