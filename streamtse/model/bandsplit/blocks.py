"""The separator's layers: a full-band path that knows the speaker, and a path for each band."""

import torch
from torch import Tensor, nn

from streamtse.model.bandsplit.bands import BANDS
from streamtse.model.bandsplit.config import BandSplitConfig
from streamtse.model.bandsplit.memory import Memory

# Each band tells the full-band path this many numbers, and hears as many back.
SUMMARY = 8


class FullBandLayer(nn.Module):
    """Follows the whole spectrum through time, and decides which parts are the target's."""

    def __init__(self, config: BandSplitConfig) -> None:
        super().__init__()
        width, lookahead = config.full_width, config.lookahead_hidden
        self.width = width
        self.summarise = nn.Linear(config.band_width, SUMMARY)
        self.from_bands = nn.Linear(BANDS * SUMMARY, width)
        self.norm = nn.LayerNorm(width)
        self.from_voice = nn.Linear(config.dimension, width)
        self.lstm = nn.LSTM(width, width)
        self.backward_lstm = nn.LSTM(width, lookahead) if lookahead else None
        self.contract = nn.Linear(width + lookahead, width)
        self.to_bands = nn.Linear(width, BANDS * SUMMARY)
        self.spread = nn.Linear(SUMMARY, config.band_width)

    def forward(
        self, grid: Tensor, full: Tensor, voice: Tensor, memory: Memory, name: str
    ) -> tuple[Tensor, Tensor]:
        """`grid` is [chunks, chunk frames, BANDS, any] and `full` is [slots, frames, any]."""
        (chunks, chunk_frames), (slots, frames) = grid.shape[:2], full.shape[:2]
        full = full + self.from_bands(self.summarise(grid).reshape(slots, frames, -1))
        x = self.norm(full) * (1 + self.from_voice(voice)[:, None])
        hidden = memory.recur(name, self.lstm, x[:, :, None], self.width).squeeze(2)
        if self.backward_lstm:
            by_chunk = x.reshape(chunks, chunk_frames, -1).transpose(0, 1)
            ahead = self.backward_lstm(by_chunk.flip(0))[0].flip(0).transpose(0, 1)
            hidden = torch.cat([hidden, ahead.reshape(slots, frames, -1)], 2)
        full = full + self.contract(hidden)
        summaries = self.to_bands(full).reshape(chunks, chunk_frames, BANDS, SUMMARY)
        return grid + self.spread(summaries), full


class BandLayer(nn.Module):
    """Relates each band to its neighbours within the chunk, then follows it through time."""

    def __init__(self, config: BandSplitConfig) -> None:
        super().__init__()
        width, self.hidden = config.band_width, config.band_hidden
        self.norm = nn.LayerNorm(width)
        self.convolution = nn.Conv2d(width, width, 3, padding=1)
        self.lstm = nn.LSTM(width, self.hidden) if self.hidden else None
        self.contract = nn.Linear(self.hidden or width, width)

    def forward(self, grid: Tensor, slots: int, memory: Memory, name: str) -> Tensor:
        x = self.convolution(self.norm(grid).permute(0, 3, 1, 2)).relu().permute(0, 2, 3, 1)
        if not self.lstm:
            return grid + self.contract(x)
        grid = grid + x
        hidden = memory.recur(name, self.lstm, grid.view(slots, -1, *grid.shape[2:]), self.hidden)
        return grid + self.contract(hidden.reshape(*grid.shape[:3], -1))


class Block(nn.Module):
    def __init__(self, config: BandSplitConfig) -> None:
        super().__init__()
        self.full, self.band = FullBandLayer(config), BandLayer(config)

    def forward(
        self, grid: Tensor, full: Tensor, voice: Tensor, memory: Memory, name: str
    ) -> tuple[Tensor, Tensor]:
        grid, full = self.full(grid, full, voice, memory, f"{name}.full")
        return self.band(grid, len(full), memory, f"{name}.band"), full
