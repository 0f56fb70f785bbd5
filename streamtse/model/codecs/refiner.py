"""The starter's second look at each chunk: a small U-Net over time and frequency.

A gain for each bin cannot part two harmonics that share it. A complex sum of the bin and its
neighbours can, and convolutions learn that from little speech.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.model.layers.features import BINS, POWER_FLOOR, decibels, frame_shape

LOW_BINS = 128  # up to 4 kHz, where the harmonics are
INPUTS, LATENT_CHANNELS = 8, 8
NEIGHBOURS = ((-1, 0), (1, 0), (0, -1), (0, 1))  # in frames and bins
DILATIONS = ((1, 1), (2, 2), (4, 1))


def _unfold_bins(x: Tensor) -> Tensor:
    """Trade half of the channels for twice the bins."""
    chunks, channels, frames, _ = x.shape
    return x.permute(0, 2, 3, 1).reshape(chunks, frames, -1, channels // 2).permute(0, 3, 1, 2)


def _neighbours(x: Tensor) -> list[Tensor]:
    frames, padded = x.shape[1], F.pad(x, (1, 1, 1, 1))
    # Over half a window, a steady tone's phase turns by half a circle in every other bin.
    turn = 1.0 - 2.0 * (torch.arange(LOW_BINS, device=x.device) % 2)
    shifted = (padded[:, 1 + t : 1 + t + frames, 1 + f : 1 + f + LOW_BINS] for t, f in NEIGHBOURS)
    return [x * turn if t else x for x, (t, _) in zip(shifted, NEIGHBOURS, strict=True)]


class Refiner(nn.Module):
    """Corrects the envelope codec's filter below 4 kHz, with complex weights on each bin."""

    def __init__(self, width: int, dimension: int) -> None:
        super().__init__()
        self.input = nn.Conv2d(INPUTS, width, (3, 4), (1, 2), 1)
        self.place = nn.Parameter(torch.zeros(width, 1, LOW_BINS // 2))
        self.early = nn.Conv2d(width, width, 3, padding=1)
        self.down = nn.Conv2d(width, 2 * width, (1, 4), (1, 2), (0, 1))
        self.spread = nn.Linear(dimension, LATENT_CHANNELS * LOW_BINS // 4)
        self.from_latents = nn.Conv2d(LATENT_CHANNELS, 2 * width, 1)
        self.layers = nn.ModuleList(nn.Conv2d(2 * width, 2 * width, 3, 1, d, d) for d in DILATIONS)
        self.up = nn.Conv2d(2 * width, 2 * width, 1)
        self.late = nn.Conv2d(width, width, 3, padding=1)
        self.output = nn.Conv2d(width, 4 * (1 + len(NEIGHBOURS)), (1, 3), padding=(0, 1))
        for parameter in self.output.parameters():  # so that it starts by changing nothing
            nn.init.zeros_(parameter)

    def forward(self, latents: Tensor, spectrum: Tensor, filter_logits: Tensor) -> Tensor:
        """Filter the spectrum. All are [chunks, frames, any], and no chunk sees another."""
        sizes = [LOW_BINS, BINS - LOW_BINS]
        real, high_real, imaginary, high_imaginary = spectrum.split(sizes * 2, 2)
        logits, high_logits = filter_logits.split(sizes, 2)
        outputs = self._network(self._features(real, imaginary, logits), latents)
        correction, quadrature, *taps = outputs.float().contiguous().unbind(1)
        gain, high_gain = (logits + 2 * correction).sigmoid(), high_logits.sigmoid()
        added_real, added_imaginary = -quadrature * imaginary, quadrature * real
        for a, b, x, y in zip(
            taps[::2], taps[1::2], _neighbours(real), _neighbours(imaginary), strict=True
        ):
            added_real = added_real + a * x - b * y
            added_imaginary = added_imaginary + a * y + b * x
        real, imaginary = gain * real + 0.3 * added_real, gain * imaginary + 0.3 * added_imaginary
        return torch.cat([real, high_gain * high_real, imaginary, high_gain * high_imaginary], 2)

    @staticmethod
    def _features(real: Tensor, imaginary: Tensor, logits: Tensor) -> Tensor:
        """None depends on the mixture's level, or on its absolute phase."""
        power = (real * real + imaginary * imaginary).clamp(min=POWER_FLOOR)
        db, magnitude = decibels(power), power.sqrt()
        loudness = 2 * ((db - db.amax((1, 2), keepdim=True)) / 20).exp()
        features = [frame_shape(db), loudness, logits.clamp(-8, 8) / 3, (logits / 2).tanh()]
        cos, sin = real / magnitude, imaginary / magnitude
        for other_cos, other_sin in zip(_neighbours(cos)[::2], _neighbours(sin)[::2], strict=True):
            features += [cos * other_cos + sin * other_sin, sin * other_cos - cos * other_sin]
        return torch.stack(features, 1).contiguous(memory_format=torch.channels_last)

    def _network(self, features: Tensor, latents: Tensor) -> Tensor:
        fine = self.input(features)
        # In the layers' own type, or mixed precision would cast to and fro at each of them.
        fine = (fine + self.place.to(fine.dtype)).relu()
        fine = fine + self.early(fine).relu()
        spread = self.spread(latents).unflatten(2, (-1, LATENT_CHANNELS)).permute(0, 3, 1, 2)
        coarse = self.down(fine) + self.from_latents(spread)
        for layer in self.layers:
            coarse = coarse + layer(coarse).relu()
        fine = fine + _unfold_bins(self.up(coarse))
        return _unfold_bins(self.output(fine + self.late(fine).relu()))
