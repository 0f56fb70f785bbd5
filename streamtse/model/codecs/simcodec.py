"""SimCodec: a HiFi-GAN-style autoencoder with one codebook, and no norm over time."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.chunking import GENTSE_HOP, SAMPLE_RATE, Chunking, Offline
from streamtse.model.codecs.base import Codec
from streamtse.model.gentse.config import SimCodecShape
from streamtse.specs import CodecSpec

SLOPE, NORM_EPS = 0.1, 1e-6


def _centred(inputs: int, outputs: int, kernel: int, dilation: int = 1) -> nn.Conv1d:
    return nn.Conv1d(inputs, outputs, kernel, padding=kernel // 2 * dilation, dilation=dilation)


def _resampling(stride: int) -> tuple[int, int, int]:
    """Return a kernel size, stride and padding that change a length by exactly this factor."""
    return 2 * stride + stride % 2, stride, (stride + 1) // 2


class Residual(nn.Module):
    """A series of residual blocks, each a dilated convolution and then a plain one."""

    def __init__(self, width: int, kernel: int, dilations: tuple[int, ...]) -> None:
        super().__init__()
        self.dilated = nn.ModuleList(_centred(width, width, kernel, x) for x in dilations)
        self.plain = nn.ModuleList(_centred(width, width, kernel) for _ in dilations)

    def forward(self, x: Tensor) -> Tensor:
        """Map [slots, width, time] to the same shape."""
        for dilated, plain in zip(self.dilated, self.plain, strict=True):
            x = x + plain(F.leaky_relu(dilated(F.leaky_relu(x, SLOPE)), SLOPE))
        return x


class Stage(nn.Module):
    """Resamples its input, and then averages several residual blocks that run side by side.

    In the encoder, the running sum is normalised after each block is added.
    """

    def __init__(self, resample: nn.Conv1d | nn.ConvTranspose1d, shape: SimCodecShape) -> None:
        super().__init__()
        width, encodes = resample.out_channels, isinstance(resample, nn.Conv1d)
        self.resample = resample
        self.blocks = nn.ModuleList(Residual(width, k, shape.dilations) for k in shape.kernels)
        self.norms = nn.ModuleList()
        if encodes:
            self.norms.extend(nn.LayerNorm(width, NORM_EPS) for _ in shape.kernels)

    def forward(self, x: Tensor) -> Tensor:
        """Map [slots, inputs, time] to [slots, outputs, resampled time]."""
        x = self.resample(x)
        total = x
        for index, block in enumerate(self.blocks):
            total = total + block(x) if index else block(x)
            total = self.norms[index](total.mT).mT if self.norms else total
        return total / len(self.blocks)


class SimCodec(Codec):
    """GenTSE's codec. It is not causal, so it only runs offline."""

    entries: Tensor

    def __init__(self, shape: SimCodecShape) -> None:
        super().__init__()
        self.spec = CodecSpec("simcodec", SAMPLE_RATE, GENTSE_HOP, 0, 1, shape.size)
        widths = [shape.width >> stage for stage in range(len(shape.strides) + 1)]
        stages = [(widths[i], widths[i + 1], _resampling(s)) for i, s in enumerate(shape.strides)]
        self.encoder = nn.Sequential(
            _centred(1, widths[-1], 7),
            *(Stage(nn.Conv1d(b, a, *geometry), shape) for a, b, geometry in reversed(stages)),
            nn.LeakyReLU(SLOPE),
            _centred(shape.width, shape.dimension, 3),
        )
        self.register_buffer("entries", torch.randn(shape.size, shape.dimension))
        self.decoder = nn.Sequential(
            _centred(shape.dimension, shape.width, 7),
            *(Stage(nn.ConvTranspose1d(a, b, *geometry), shape) for a, b, geometry in stages),
            nn.LeakyReLU(SLOPE),
            _centred(widths[-1], 1, 7),
            nn.Tanh(),
        )

    def encode(self, samples: Tensor) -> Tensor:
        return self.encoder(samples[:, None]).mT

    def decode(self, latents: Tensor, mixture: Tensor, chunking: Chunking | Offline) -> Tensor:
        return self.decoder(latents.mT)[:, 0]
