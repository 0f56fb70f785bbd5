"""Mixes channels down to mono, without letting one of inverted polarity cancel the others."""

from dataclasses import dataclass

import numpy as np

from streamtse.errors import AudioError
from streamtse.runtime.audio.samples import Samples, as_samples

# Blocks are counted from the start of the audio, so packet size cannot change a decision.
BLOCK_FRAMES = 256
DECAY_PER_BLOCK = 0.995
# Correlation with the first channel is 1 for a copy of it, and -1 for an inverted copy. Unrelated
# channels can be below OPPOSED for a moment, so that counts only once it has lasted.
MIRRORED, OPPOSED, RELEASED, OPPOSED_BLOCKS = -0.9, -0.6, -0.3, 8


@dataclass
class _Polarity:
    """The running correlation of one channel with the first, and the sign that it calls for."""

    product: float = 0.0
    power: float = 0.0
    opposed_blocks: int = 0
    sign: float = 1.0

    def update(self, product: float, power: float) -> float:
        """Take in one block's sums, and return the sign that the next block fades to."""
        if power > 0:
            self.product = self.product * DECAY_PER_BLOCK + product
            self.power = self.power * DECAY_PER_BLOCK + power
            correlation = self.product / self.power
            self.opposed_blocks = self.opposed_blocks + 1 if correlation < OPPOSED else 0
            if correlation < MIRRORED or self.opposed_blocks >= OPPOSED_BLOCKS:
                self.sign = -1.0
            elif correlation > RELEASED:
                self.sign = 1.0
        return self.sign


class Downmix:
    """Averages the channels of one recording or stream, or picks one. It adds no delay."""

    def __init__(self, channel: int | None = None) -> None:
        self._channel = channel
        self._polarities: list[_Polarity] = []

    def __call__(self, frames: np.ndarray) -> Samples:
        """Turn floats of shape [frames, channels] into mono. Refused audio leaves no trace."""
        channel, channels = self._channel, frames.shape[1]
        if channel is not None and channel >= channels:
            raise AudioError(
                f"There is no channel {channel} in audio of {channels}. They count from 0."
            )
        if channel is not None or channels == 1 or not len(frames):
            return as_samples(frames[:, channel or 0])
        rows = self._in_phase(as_samples(frames.T))
        return rows.sum(0) * np.float32(1 / channels)

    def _in_phase(self, rows: Samples) -> Samples:
        """Invert those of the rows, [channels, frames], that would cancel the first."""
        if not self._polarities:
            self._polarities = [_Polarity() for _ in rows[1:]]
            self._unfinished = rows[:, :0]
            self._signs = np.ones((len(rows), 2), np.float32)  # At the block's start and end.
        start, joined = self._unfinished.shape[1], np.concatenate([self._unfinished, rows], 1)
        whole = joined.shape[1] // BLOCK_FRAMES * BLOCK_FRAMES
        self._unfinished, signs = joined[:, whole:].copy(), self._signs
        if whole:
            decided = self._decide(joined[:, :whole].reshape(len(rows), -1, BLOCK_FRAMES))
            signs = np.concatenate([signs, decided], 1)
            self._signs = signs[:, -2:]
        if (signs == signs[:, :1]).all():
            return rows * signs[:, :1] if signs.min() < 0 else rows
        fade = np.arange(BLOCK_FRAMES, dtype=np.float32) / BLOCK_FRAMES
        gains: Samples = signs[:, :-1, None] + (signs[:, 1:] - signs[:, :-1])[:, :, None] * fade
        return rows * gains.reshape(len(rows), -1)[:, start : joined.shape[1]]

    def _decide(self, blocks: Samples) -> Samples:
        """Return each channel's sign after each of the blocks, [channels, blocks, frames]."""
        blocks = blocks - blocks.mean(2, keepdims=True)  # A shared DC offset is no evidence.
        powers = np.einsum("cbf,cbf->cb", blocks, blocks)
        products = np.einsum("cbf,bf->cb", blocks[1:], blocks[0])
        sums = zip(products.tolist(), ((powers[1:] + powers[0]) / 2).tolist(), strict=True)
        signs = [list(map(x.update, *pair)) for x, pair in zip(self._polarities, sums, strict=True)]
        return np.array([[1.0] * blocks.shape[1], *signs], np.float32)
