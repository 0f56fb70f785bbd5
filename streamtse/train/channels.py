"""Random recording channels, so that a microphone or a room does not give a speaker away.

Filters are applied to a whole crop's spectrum, so a room's echo wraps round to the crop's start,
where it stands in for the echo of earlier speech.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import fft

from streamtse.acoustics import band_pass, frequencies, synthetic_room, through_codec
from streamtse.chunking import SAMPLE_RATE
from streamtse.runtime.audio.samples import MIN_RATE, Samples
from streamtse.train.recipe import Shares

Spectrum = NDArray[np.complex64]
# Opus and MP3 are slow to encode, so they are drawn less often.
CODEC_SHARES = {"mulaw": 0.42, "alaw": 0.14, "gsm": 0.3, "mp3": 0.1, "opus": 0.04}
BAND_ORDERS = (1, 2, 4, 8, 16, 64)  # from gentle to a wall
SYNTHETIC_ROOM_SHARE, SYNTHETIC_NOISE_SHARE = 0.35, 0.3
RIPPLE_POINTS = 8


@dataclass(frozen=True)
class Surroundings:
    """Measured impulse responses and noise. Synthetic ones are drawn too, or alone."""

    rooms: list[Samples] = field(default_factory=list)
    noises: list[Samples] = field(default_factory=list)


@dataclass(frozen=True)
class Channel:
    """What all the voices in one recording share."""

    room: Samples | None = None
    band: tuple[float, float, int] | None = None  # low edge, high edge and order
    codec: str | None = None
    noise_db: float | None = None  # against a voice's level
    noise: int | None = None  # which recording, if it is not synthetic


def draw_channel(random: Generator, shares: Shares, surroundings: Surroundings) -> Channel:
    """Draw a room, a band, a codec and a noise, each as often as its share says."""
    room = band = codec = noise_db = noise = None
    if random.random() < shares.reverberant:
        room = draw_room(random, surroundings)
    if random.random() < shares.narrowband:
        band = _draw_band(random)
    if random.random() < shares.coded:
        codec = str(random.choice(list(CODEC_SHARES), p=list(CODEC_SHARES.values())))
    if random.random() < shares.noisy:
        noise_db = -random.uniform(0, 12) if random.random() < 0.5 else -random.uniform(12, 35)
        if surroundings.noises and random.random() > SYNTHETIC_NOISE_SHARE:
            noise = int(random.integers(len(surroundings.noises)))
    return Channel(room, band, codec, noise_db, noise)


def draw_room(random: Generator, surroundings: Surroundings) -> Samples:
    """A measured impulse response, or a synthetic one with an RT60 of 0.15 to 0.9 s."""
    if surroundings.rooms and random.random() > SYNTHETIC_ROOM_SHARE:
        return surroundings.rooms[random.integers(len(surroundings.rooms))]
    return synthetic_room(random, random.uniform(0.15, 0.9), random.uniform(-5, 12))


def _draw_band(random: Generator) -> tuple[float, float, int]:
    kind = random.random()
    if kind < 0.45:  # a telephone
        low, high = random.uniform(150, 400), random.uniform(3_200, 3_900)
    elif kind < 0.8:  # a laptop's or a phone's own microphone
        low, high = random.uniform(100, 450), random.uniform(4_000, 8_000)
    else:  # a low sample rate
        return random.uniform(20, 200), random.uniform(0.45 * MIN_RATE, 5_500), BAND_ORDERS[-1]
    return low, high, int(random.choice(BAND_ORDERS))


def ripple(random: Generator, samples: int, depth_db: float) -> Samples:
    """A microphone's own colour: a smooth gain for each bin."""
    knots = np.linspace(0, 1, RIPPLE_POINTS) ** 2 * SAMPLE_RATE / 2
    gains = 10 ** (random.normal(0, depth_db, RIPPLE_POINTS) / 20)
    return np.interp(frequencies(samples), knots, gains).astype(np.float32)


def line_gain(channel: Channel, samples: int) -> Samples | float:
    """The gain of the channel's band at each bin."""
    return band_pass(frequencies(samples), *channel.band) if channel.band else 1.0


def in_room(random: Generator, spectrum: Spectrum, room: Samples, samples: int) -> Spectrum:
    """Place a voice somewhere in a room: its direct path is a little stronger or weaker."""
    response = room[:samples].copy()
    response[SAMPLE_RATE // 400 :] *= 10 ** (random.uniform(-6, 3) / 20)
    return spectrum * fft.rfft(response, samples)


def noise_spectrum(
    random: Generator, channel: Channel, surroundings: Surroundings, samples: int
) -> Spectrum:
    """A stretch of the channel's noise, at any level."""
    if channel.noise is None:
        white = random.standard_normal(2 * (samples // 2 + 1), np.float32).view(np.complex64)
        # From white, through pink, to brown.
        tilt = np.maximum(frequencies(samples), 50) ** np.float32(-random.uniform(0, 1))
        return white * tilt * ripple(random, samples, 3.0)
    recording = surroundings.noises[channel.noise]
    places = random.integers(len(recording)) + np.arange(samples)
    return fft.rfft(recording.take(places, mode="wrap")) * ripple(random, samples, 4.0)


def transmit(random: Generator, samples: Samples, channel: Channel) -> Samples:
    """Pass a finished recording through the channel's codec."""
    if channel.codec is None:
        return samples
    return through_codec(samples, channel.codec, random.uniform(0.7, 0.95))
