"""Dynamic mixing: two-speaker batches in which each voice is the target once."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from streamtse.chunking import MEL_HOP, SAMPLE_RATE
from streamtse.train.corpus import Corpus
from streamtse.train.recipe import Shares

# A voice played at another speed counts as another speaker.
SPEEDS = (1.0, 0.95, 1.05, 0.9, 1.1, 0.85, 1.15)
MIN_REFERENCE_SECONDS = 1.0
# A real reference comes from another day, with another microphone and a slightly different pitch.
VOICE_RIPPLE_DB, REFERENCE_RIPPLE_DB = 1.5, 3.5
REFERENCE_DRIFTS = (1.0, 0.97, 1.03, 0.94, 1.06)


class Batch(NamedTuple):
    mixture: Tensor
    target: Tensor  # all zeros where the speaker is absent
    reference: Tensor  # padded on the left
    reference_frames: Tensor
    identity: Tensor  # speaker and speed, as one class


def tape_needed(crop_seconds: float) -> int:
    """Samples that a speaker needs for a crop and a reference that do not overlap."""
    return math.ceil((crop_seconds + MIN_REFERENCE_SECONDS) * max(SPEEDS) * SAMPLE_RATE)


class Mixer:
    """Row i is mixed with row -1 - i. With no `shares`, voices are left as they were recorded."""

    def __init__(self, corpus: Corpus, snr_db: tuple[float, float], shares: Shares | None) -> None:
        self.corpus, self.augment, self.shares = corpus, shares is not None, shares or Shares()
        self.device, self._snr_db = corpus.device, snr_db
        self.generator = torch.Generator(self.device)
        self.speeds = SPEEDS if self.augment else SPEEDS[:1]
        self._speed_values = torch.tensor(self.speeds, device=self.device)

    def batch(self, seed: int, size: int, samples: int, reference_frames: int) -> Batch:
        """It depends on nothing but its arguments, so a resumed run sees what it would have."""
        self.generator.manual_seed(seed)
        weights = self.corpus.weights
        speakers = torch.multinomial(weights, size, size > len(weights), generator=self.generator)
        # Speeds go by row, so that each is one transform; the shuffle below frees the pairs.
        speed = (torch.arange(size, device=self.device) + seed) % len(self.speeds)
        rate, tape = self._speed_values[speed], self.corpus.lengths[speakers]
        spare = tape - samples * rate
        drift = REFERENCE_DRIFTS[seed % len(REFERENCE_DRIFTS) * self.augment]
        rate = rate * drift
        short = self._uniform(size, MIN_REFERENCE_SECONDS * SAMPLE_RATE / MEL_HOP, reference_frames)
        frames = torch.where(
            self._chance(size, self.shares.short_reference), short, reference_frames
        )
        frames = frames.minimum(spare / rate / MEL_HOP).clamp(max=reference_frames).long()
        start = self._uniform(size) * tape
        reference_end = start - self._uniform(size) * (spare - frames * MEL_HOP * rate)
        padded = reference_frames * MEL_HOP
        order = torch.randperm(size, generator=self.generator, device=self.device)
        voices = self._play(speakers, start, samples, seed)[order]
        reference = self._play(speakers, reference_end - padded * rate, padded, seed, drift)[order]
        speakers, speed, frames = speakers[order], speed[order], frames[order]

        if self.augment:
            narrow = self._chance(size, self.shares.narrowband / 2)
            narrow = narrow | narrow.flip(0)
            voices = self._colour(voices, VOICE_RIPPLE_DB, narrow) * self._turns(size, samples)
            narrow = (narrow & self._chance(size, 0.5)) | self._chance(
                size, self.shares.narrowband / 2
            )
            reference = self._colour(reference, REFERENCE_RIPPLE_DB, narrow)
            reference = reference + self._noise(reference)
        real = torch.arange(padded, 0, -1, device=self.device) <= frames[:, None] * MEL_HOP
        mixture, target = self._mix(voices, speakers)
        return Batch(mixture, target, reference * real, frames, speakers * len(SPEEDS) + speed)

    def _mix(self, voices: Tensor, speakers: Tensor) -> tuple[Tensor, Tensor]:
        size = len(voices)
        alone = self._chance(size, self.shares.alone) | (speakers == speakers.flip(0))
        target = voices * ~(self._chance(size, self.shares.absent) & ~alone)[:, None]
        mixture = target + voices.flip(0) / self._gain(size, *self._snr_db) * ~alone[:, None]
        if not self.augment:
            return mixture, target
        gain = self._gain(size, -25, 10)
        return (mixture + self._noise(mixture)) * gain, target * gain

    def _play(
        self, speakers: Tensor, offsets: Tensor, samples: int, turn: int, drift: float = 1.0
    ) -> Tensor:
        played, count = torch.empty(len(speakers), samples, device=self.device), len(self.speeds)
        for first in range(min(count, len(speakers))):
            rows, speed = slice(first, None, count), self.speeds[(first + turn) % count] * drift
            cut = self.corpus.cut(speakers[rows], offsets[rows].long(), round(samples * speed))
            played[rows] = torch.fft.irfft(torch.fft.rfft(cut), samples) / speed
        return played

    def _colour(self, x: Tensor, ripple_db: float, narrowband: Tensor) -> Tensor:
        """Another microphone for each row, so that the channel does not give the speaker away."""
        frequency = torch.linspace(0, 1, x.shape[1] // 2 + 1, device=self.device)
        ripples = torch.arange(1, 6, device=self.device)[:, None] * math.pi * frequency.sqrt()
        db = self._uniform(len(x) * 5, -ripple_db, ripple_db).view(-1, 5) @ ripples.cos()
        cutoff = torch.where(narrowband, self._uniform(len(x), 0.42, 0.5), 1.0)
        response = 10 ** (db / 20) * (frequency <= cutoff[:, None])
        return torch.fft.irfft(torch.fft.rfft(x) * response, x.shape[1])

    def _turns(self, size: int, samples: int) -> Tensor:
        """Gates that make some voices start late or stop early."""
        time = torch.arange(samples, device=self.device)
        change = self._uniform(size, 0.2, 0.8)[:, None] * samples
        direction = torch.where(self._chance(size, 0.5), 1, -1)[:, None]
        gate = (direction * (time - change) / MEL_HOP).clamp(0, 1)
        return torch.where(self._chance(size, self.shares.taking_turns)[:, None], gate, 1.0)

    def _noise(self, x: Tensor) -> Tensor:
        white = torch.randn(x.shape, generator=self.generator, device=self.device)
        noise = self._colour(white, 10.0, self._chance(len(x), self.shares.narrowband))
        level = x.std(1, keepdim=True) / noise.std(1, keepdim=True) * self._gain(len(x), -40, -10)
        return noise * level * self._chance(len(x), self.shares.noisy)[:, None]

    def _uniform(self, size: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        return torch.empty(size, device=self.device).uniform_(low, high, generator=self.generator)

    def _gain(self, size: int, low_db: float, high_db: float) -> Tensor:
        return 10 ** (self._uniform(size, low_db, high_db)[:, None] / 20)

    def _chance(self, size: int, share: float) -> Tensor:
        return self._uniform(size) < share
