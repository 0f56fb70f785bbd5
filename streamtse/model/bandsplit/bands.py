"""From a spectrum to a grid of bands, and from that grid to a filter on the spectrum.

Below 2 kHz, where two voices' harmonics share bins, the bands are narrow, the network sees phase,
and each output bin is a complex sum of the bin and its four neighbours. Above, it is a real gain.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.model.layers.features import BINS, POWER_FLOOR, RANGE_DB, decibels, power

LOW_BINS, LOW_BANDS, HIGH_BANDS = 64, 16, 8
BANDS = LOW_BANDS + HIGH_BANDS
LOW_BAND_BINS, HIGH_BAND_BINS = LOW_BINS // LOW_BANDS, (BINS - LOW_BINS) // HIGH_BANDS
LOW_FEATURES = 6
# A gain, a quarter turn of the bin itself, and a complex weight on each neighbour.
LOW_OUTPUTS = 10
TAP_SCALE = 0.3


def _low_parts(spectrum: Tensor) -> tuple[Tensor, Tensor]:
    return spectrum[..., :LOW_BINS], spectrum[..., BINS : BINS + LOW_BINS]


def _neighbours(x: Tensor) -> list[Tensor]:
    """The frame before and after, and the bin below and above. [chunks, frames, LOW_BINS]"""
    padded = F.pad(x, (1, 1, 1, 1))
    # Over half a window, a steady tone's phase turns by half a circle in every other bin.
    turn = 1.0 - 2.0 * (torch.arange(LOW_BINS, device=x.device) % 2)
    before, after = padded[:, :-2, 1:-1] * turn, padded[:, 2:, 1:-1] * turn
    return [before, after, padded[:, 1:-1, :-2], padded[:, 1:-1, 2:]]


def band_features(spectrum: Tensor, level_db: Tensor) -> tuple[Tensor, Tensor]:
    """Describe the low and the high bands, whatever the mixture's level and absolute phase.

    `spectrum` is [chunks, frames, 2 * BINS] and `level_db` is [chunks, frames, 1]. Each result is
    [chunks, frames, bands, features].
    """
    energy = power(spectrum).clamp(min=POWER_FLOOR)
    db = (decibels(energy) - level_db).clamp(min=-RANGE_DB)
    log_magnitude, magnitude = db / 20 + 1.5, energy[..., :LOW_BINS].sqrt()
    cos, sin = (x / magnitude for x in _low_parts(spectrum))
    low = [log_magnitude[..., :LOW_BINS], (db[..., :LOW_BINS] / 20).exp()]
    for other_cos, other_sin in zip(_neighbours(cos)[::2], _neighbours(sin)[::2], strict=True):
        low += [cos * other_cos + sin * other_sin, sin * other_cos - cos * other_sin]
    return (
        torch.cat([x.unflatten(2, (LOW_BANDS, -1)) for x in low], 3),
        log_magnitude[..., LOW_BINS:-1].unflatten(2, (HIGH_BANDS, -1)),
    )


class BandEncoder(nn.Module):
    """Embeds `band_features` as a grid [chunks, frames, BANDS, width]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.low = nn.Linear(LOW_FEATURES * LOW_BAND_BINS, width)
        self.high = nn.Linear(HIGH_BAND_BINS, width)
        self.position = nn.Parameter(0.1 * torch.randn(BANDS, width))

    def forward(self, low: Tensor, high: Tensor) -> Tensor:
        grid = torch.cat([self.low(low), self.high(high)], 2)
        return grid + self.position.to(grid.dtype)


class FilterHead(nn.Module):
    """Reads the weights of the filter from the grid, for `apply_filter`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.expand = nn.Linear(width, 2 * width)
        self.low = nn.Linear(2 * width, LOW_OUTPUTS * LOW_BAND_BINS)
        self.high = nn.Linear(2 * width, HIGH_BAND_BINS)
        with torch.no_grad():  # so that training starts from a flat gain
            for parameter in (*self.low.parameters(), *self.high.parameters()):
                parameter.mul_(0.1)

    def forward(self, grid: Tensor) -> tuple[Tensor, Tensor]:
        parts = grid.split([LOW_BANDS, HIGH_BANDS], 2)
        low, high = (self.expand(x.contiguous()).relu() for x in parts)
        low = self.low(low).unflatten(3, (LOW_OUTPUTS, -1)).transpose(2, 3).flatten(3)
        return low.float(), self.high(high).flatten(2).float()


def apply_filter(spectrum: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Filter [chunks, frames, 2 * BINS]. No chunk reads another's frames."""
    real, imaginary = _low_parts(spectrum)
    logit, quarter_turn, *taps = low.unbind(2)
    added_real, added_imaginary = -quarter_turn * imaginary, quarter_turn * real
    neighbours = zip(_neighbours(real), _neighbours(imaginary), strict=True)
    for a, b, (x, y) in zip(taps[::2], taps[1::2], neighbours, strict=True):
        added_real = added_real + a * x - b * y
        added_imaginary = added_imaginary + a * y + b * x
    gain = (2 * logit).sigmoid()
    high_gain = (2 * torch.cat([high, high[..., -1:]], 2)).sigmoid()
    parts = [
        gain * real + TAP_SCALE * added_real,
        high_gain * spectrum[..., LOW_BINS:BINS],
        gain * imaginary + TAP_SCALE * added_imaginary,
        high_gain * spectrum[..., BINS + LOW_BINS :],
    ]
    return torch.cat(parts, 2)
