"""Causal resampling between a stream's 16 kHz and Mimi's 24 kHz, inside the graphs."""

import torch
from torch import Tensor, nn

from streamtse.chunking import SAMPLE_RATE
from streamtse.model.codecs.mimi.past import Past, Shapes
from streamtse.model.layers.features import full_precision

BLOCK_SECONDS = 0.004  # the filter's length. It delays the signal by half of that
RESAMPLER_DELAY = round(BLOCK_SECONDS * SAMPLE_RATE / 2)
CUTOFF_HZ, KAISER_BETA = 7_800, 5.0


class Resampler(nn.Module):
    """A windowed-sinc filter, as one matrix from two blocks of input to one block of output."""

    matrix: Tensor

    def __init__(self, name: str, from_rate: int, to_rate: int) -> None:
        super().__init__()
        self.name, self.block = name, round(BLOCK_SECONDS * from_rate)
        inputs = torch.arange(-self.block, self.block, dtype=torch.float64) / from_rate
        outputs = torch.arange(round(BLOCK_SECONDS * to_rate), dtype=torch.float64) / to_rate
        seconds = outputs - BLOCK_SECONDS / 2 - inputs[:, None]
        inside = 1 - (2 * seconds / BLOCK_SECONDS).square()
        window = torch.special.i0(KAISER_BETA * inside.clamp(min=0).sqrt()) * (inside > 1e-9)
        taps = torch.sinc(2 * CUTOFF_HZ * seconds) * window
        self.register_buffer("matrix", (taps / taps.sum(0)).float(), persistent=False)

    def state_shapes(self) -> Shapes:
        """One stream's last block of input."""
        return {self.name: (self.block,)}

    def forward(self, samples: Tensor, past: Past) -> Tensor:
        """Resample [slots, whole blocks of samples]."""
        blocks = past.prepend(self.name, samples, self.block).unflatten(1, (-1, self.block))
        with full_precision(samples):
            return (torch.cat([blocks[:, :-1], blocks[:, 1:]], 2) @ self.matrix).flatten(1)
