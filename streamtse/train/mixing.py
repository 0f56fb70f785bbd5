"""Dynamic mixing. Two voices share a scene, and each of them is the target of one example."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from scipy import fft

from streamtse.chunking import MEL_HOP, SAMPLE_RATE
from streamtse.model.batch import Batch
from streamtse.runtime.audio.samples import Samples
from streamtse.train import channels
from streamtse.train.channels import Channel, Spectrum, Surroundings
from streamtse.train.corpus import TAPE_RMS, Corpus
from streamtse.train.recipe import Shares

# A voice played at another speed counts as another speaker.
SPEEDS = (1.0, 0.95, 1.05, 0.9, 1.1, 0.85, 1.15)
MIN_REFERENCE_FRAMES = 63  # one second
# The length of a cut is rounded up, by this factor at most, to one that is quick to transform.
ROUNDING = 1.02
# A reference from another day has another microphone's colour, and a slightly different pitch.
VOICE_RIPPLE_DB, REFERENCE_RIPPLE_DB, MAX_DRIFT = 2.0, 4.0, 0.04
FAINT_DB = (8.0, 22.0)
# Speakers whose names sort this close together mostly come from one corpus, and sound alike.
NEIGHBOURHOOD, NEIGHBOUR_SHARE = 25, 0.5
# One speaker at two speeds this far apart makes two voices with the very same microphone.
TWIN_SHARE, TWIN_SPEED_GAP = 0.08, 0.19
FADE_SAMPLES = 256


class Turn(NamedTuple):
    """Who speaks, and where on their tape."""

    speaker: int
    speed: int  # an index into SPEEDS
    start: int


def tape_needed(crop_seconds: float) -> int:
    """Count the samples that a speaker needs for a crop and a reference that do not overlap."""
    fastest = max(SPEEDS) * (1 + MAX_DRIFT) * ROUNDING
    return math.ceil((crop_seconds * SAMPLE_RATE + MIN_REFERENCE_FRAMES * MEL_HOP) * fastest)


def _gain(decibels: float) -> np.float32:
    return np.float32(10 ** (decibels / 20))


def _energy(spectrum: Spectrum) -> float:
    return float(np.vdot(spectrum, spectrum).real) + 1e-12


class Mixer:
    """Makes batches from a corpus. With no `shares`, voices are left as they were recorded."""

    def __init__(
        self,
        corpus: Corpus,
        snr_db: tuple[float, float],
        shares: Shares | None,
        surroundings: Surroundings | None = None,
    ) -> None:
        self.corpus, self._snr_db = corpus, snr_db
        self._augment, self._shares = shares is not None, shares or Shares()
        self._surroundings = surroundings or Surroundings()

    def batch(self, seed: int, size: int, samples: int, reference_frames: int) -> Batch:
        """Mix `size` examples. The same arguments give the same batch, as resuming needs."""
        random = np.random.default_rng(seed)
        rows = [x for _ in range(size // 2) for x in self._scene(random, samples, reference_frames)]
        return Batch(*(torch.from_numpy(np.array(column)) for column in zip(*rows, strict=True)))

    def _scene(self, random: Generator, samples: int, reference_frames: int) -> list[tuple]:
        shares, turns = self._shares, self._cast(random)
        channel = channels.draw_channel(random, shares, self._surroundings)
        gates = self._gates(random, samples)
        voices = [
            self._voice(random, turn, samples, channel, gate)
            for turn, gate in zip(turns, gates, strict=True)
        ]
        noise, rows = self._noise(random, channel, samples), []
        for turn, target, other in zip(turns, voices, voices[::-1], strict=True):
            if random.random() < shares.alone:
                others = np.zeros_like(target)
            else:
                others = self._others(random, turns, other, channel)
                target = target * (random.random() >= shares.absent)
            level = _gain(random.uniform(-25, 10) if self._augment else 0)
            mixture = channels.transmit(random, target + others + noise, channel)
            reference, frames = self._reference(random, turn, samples, reference_frames, channel)
            identity = turn.speaker * len(SPEEDS) + turn.speed
            rows.append((mixture * level, target * level, reference, frames, identity))
        return rows

    def _turn(self, random: Generator, speaker: int) -> Turn:
        speed = int(random.integers(len(SPEEDS))) if self._augment else 0
        return Turn(speaker, speed, int(random.integers(self.corpus.lengths[speaker])))

    def _cast(self, random: Generator) -> list[Turn]:
        """Two different voices."""
        first = self._turn(random, self.corpus.draw(random))
        kind = random.random() if self._augment else 1.0
        far = [i for i, x in enumerate(SPEEDS) if abs(x - SPEEDS[first.speed]) > TWIN_SPEED_GAP]
        if kind < TWIN_SHARE and far:
            twin = self._turn(random, first.speaker)._replace(speed=int(random.choice(far)))
            return [first, twin]
        within = NEIGHBOURHOOD if kind < NEIGHBOUR_SHARE else None
        return [first, self._turn(random, self.corpus.draw(random, [first.speaker], within))]

    def _gates(self, random: Generator, samples: int) -> list[Samples | None]:
        """When each of the two voices speaks, if they take turns. They overlap, or leave a gap."""
        if random.random() >= self._shares.taking_turns:
            return [None, None]
        time = np.arange(samples, dtype=np.float32)
        change, overlap = random.uniform(0.25, 0.75) * samples, random.uniform(-0.1, 0.3) * samples
        first = (change + overlap / 2 - time) / FADE_SAMPLES
        second = (time - change + overlap / 2) / FADE_SAMPLES
        if random.random() < 0.3:  # the second only breaks in
            first, second = (
                np.ones_like(time),
                np.minimum(second, first + samples / 4 / FADE_SAMPLES),
            )
        return [first.clip(0, 1), second.clip(0, 1)]

    def _others(
        self, random: Generator, turns: list[Turn], other: Samples, channel: Channel
    ) -> Samples:
        """The voices that are to be removed, at their level against the target's."""
        samples, shares = len(other), self._shares
        faint = random.random() < shares.faint
        if faint and random.random() < 0.5:  # distant too
            room = channels.draw_room(random, self._surroundings)
            spectrum = fft.rfft(other)
            echoing = channels.in_room(random, spectrum, room, samples)
            other = fft.irfft(echoing * math.sqrt(_energy(spectrum) / _energy(echoing)), samples)
        others = other / _gain(random.uniform(*(FAINT_DB if faint else self._snr_db)))
        if random.random() < shares.third_voice:
            third = self._turn(random, self.corpus.draw(random, [x.speaker for x in turns]))
            others += self._voice(random, third, samples, channel) / _gain(random.uniform(0, 15))
        return others

    def _voice(
        self,
        random: Generator,
        turn: Turn,
        samples: int,
        channel: Channel,
        gate: Samples | None = None,
        drift: float = 1.0,
        ripple_db: float = VOICE_RIPPLE_DB,
    ) -> Samples:
        """A stretch of speech through a channel's room and line, as loud as it was before."""
        if not self._augment:
            return self.corpus.cut(turn.speaker, turn.start, samples)
        # Reading more or less of the tape into the same number of bins changes its speed.
        count = fft.next_fast_len(round(samples * SPEEDS[turn.speed] * drift))
        speech = self.corpus.cut(turn.speaker, turn.start, count)
        if gate is not None:
            speech *= gate[np.arange(count) * samples // count]
        dry = fft.rfft(speech)[: samples // 2 + 1] * np.float32(samples / count)
        dry = np.pad(dry, (0, samples // 2 + 1 - len(dry)))
        colour = channels.ripple(random, samples, ripple_db)
        heard = dry * (colour * channels.line_gain(channel, samples))
        if channel.room is not None:
            heard = channels.in_room(random, heard, channel.room, samples)
        return fft.irfft(heard * math.sqrt(_energy(dry) / _energy(heard)), samples)

    def _noise(self, random: Generator, channel: Channel, samples: int) -> Samples:
        if channel.noise_db is None:
            return np.zeros(samples, np.float32)
        spectrum = channels.noise_spectrum(random, channel, self._surroundings, samples)
        noise = fft.irfft(spectrum * channels.line_gain(channel, samples), samples)
        return noise * (TAPE_RMS * _gain(channel.noise_db) / (noise.std() + np.float32(1e-9)))

    def _reference(
        self, random: Generator, turn: Turn, samples: int, most_frames: int, scene: Channel
    ) -> tuple[Samples, int]:
        """Other speech from the same tape, padded on the left, and its count of real frames."""
        channel, drift, ripple_db = scene, 1.0, VOICE_RIPPLE_DB
        if self._augment:
            drift = 1 + random.triangular(-MAX_DRIFT, 0, MAX_DRIFT)
            if random.random() >= self._shares.same_channel:
                channel = channels.draw_channel(random, self._shares, self._surroundings)
                ripple_db = REFERENCE_RIPPLE_DB
        if channel.noise_db is not None:  # nobody enrols at 0 dB
            channel = replace(channel, noise_db=min(channel.noise_db, -8.0))
        speed = SPEEDS[turn.speed] * (ROUNDING if self._augment else 1)
        spare = self.corpus.lengths[turn.speaker] - math.ceil(samples * speed)
        frames = most_frames
        if random.random() < self._shares.short_reference:
            frames = round(random.uniform(MIN_REFERENCE_FRAMES, frames))
        frames = min(frames, most_frames, int(spare / (speed * drift) / MEL_HOP))
        if self._augment:  # a transform of an awkward length is slow
            frames = max(fft.prev_fast_len(frames), min(frames, MIN_REFERENCE_FRAMES))
        count = frames * MEL_HOP
        before = math.ceil(count * speed * drift)
        turn = turn._replace(start=turn.start - int(random.integers(before, spare + 1)))
        speech = self._voice(random, turn, count, channel, None, drift, ripple_db)
        heard = channels.transmit(random, speech + self._noise(random, channel, count), channel)
        return np.pad(heard, (most_frames * MEL_HOP - count, 0)), frames
