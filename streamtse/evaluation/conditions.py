"""The conditions of `evaluate --conditions`, such as phone lines, rooms and noise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import scipy.signal
import soxr
from numpy.random import Generator

from streamtse.acoustics import band_pass, frequencies, synthetic_room, through_codec
from streamtse.chunking import SAMPLE_RATE
from streamtse.evaluation.cases import mix
from streamtse.runtime.audio.samples import MIN_RATE, Samples
from streamtse.runtime.voice import Voice

# A band is its low edge, its high edge and its Butterworth order.
PHONE, LAPTOP = (300, 3_400, 16), (250, 7_000, 4)
ROOM_RT60, DISTANT_DIRECT_DB, DISTANT_DB, NOISE_DB = 0.5, -6.0, 15, 5


@dataclass(frozen=True)
class Scene:
    """The signals of one trial.

    The ideal output is `target`, which includes the effects of the condition's room and phone band.
    """

    target: Samples
    other: Samples
    reference: Samples
    codec: str | None = None  # the telephone codec that the mixture passes through

    @property
    def mixture(self) -> Samples:
        """The mixture that the model receives: both signals, passed through the codec if any."""
        mixture = self.target + self.other
        return through_codec(mixture, self.codec) if self.codec else mixture


Change = Callable[[Scene, Generator], Scene]


@dataclass(frozen=True)
class Condition:
    """A named series of changes to a clean scene.

    `kind` says which signals are in the mixture, which determines the metrics that apply.
    """

    name: str
    kind: Literal["alone", "two voices", "disturbed", "absent"]
    changes: Sequence[Change] = ()

    def scene(self, clean: Scene, seed: int) -> Scene:
        """Apply this condition to a clean scene. The same `seed` gives the same room and noise."""
        random, scene = np.random.default_rng(seed), clean
        if self.kind == "alone":
            scene = replace(scene, other=np.zeros_like(scene.other))
        elif self.kind == "absent":
            scene = replace(scene, target=np.zeros_like(scene.target))
        for change in self.changes:
            scene = change(scene, random)
        return scene


def _filtered(samples: Samples, band: tuple[float, float, int]) -> Samples:
    gain = band_pass(frequencies(len(samples)), *band)
    return np.fft.irfft(np.fft.rfft(samples) * gain, len(samples)).astype(np.float32)


def _reverberated(samples: Samples, room: Samples) -> Samples:
    return scipy.signal.fftconvolve(samples, room)[: len(samples)]


def _laptop_reference(scene: Scene, _: Generator) -> Scene:
    return replace(scene, reference=_filtered(scene.reference, LAPTOP))


def _short_reference(scene: Scene, _: Generator) -> Scene:
    return replace(scene, reference=Voice(scene.reference).samples[:SAMPLE_RATE])


def _phone(scene: Scene, _: Generator, codec: str = "mulaw") -> Scene:
    target, other = (_filtered(x, PHONE) for x in (scene.target, scene.other))
    return replace(scene, target=target, other=other, codec=codec)


def down_a_phone_line(samples: Samples) -> Samples:
    """Pass a finished recording through a telephone's band and mu-law."""
    return through_codec(_filtered(samples, PHONE), "mulaw")


def _phone_reference(scene: Scene, _: Generator) -> Scene:
    return replace(scene, reference=down_a_phone_line(scene.reference))


def _lowest_rate(scene: Scene, _: Generator) -> Scene:
    def there_and_back(x: Samples) -> Samples:
        low = soxr.resample(np.pad(x, (0, SAMPLE_RATE // MIN_RATE)), SAMPLE_RATE, MIN_RATE)
        return soxr.resample(low, MIN_RATE, SAMPLE_RATE)[: len(x)]

    return replace(scene, target=there_and_back(scene.target), other=there_and_back(scene.other))


def _room(scene: Scene, random: Generator) -> Scene:
    """Put each voice in a synthetic room, with a direct-to-reverberant ratio of 0 dB."""
    target, other = (
        _reverberated(x, synthetic_room(random, ROOM_RT60, 0.0))
        for x in (scene.target, scene.other)
    )
    return replace(scene, target=target, other=other)


def _measured_room(rooms: list[Samples], scene: Scene, random: Generator) -> Scene:
    room = rooms[random.integers(len(rooms))]
    return replace(
        scene, target=_reverberated(scene.target, room), other=_reverberated(scene.other, room)
    )


def _distant_voice(scene: Scene, random: Generator) -> Scene:
    distant = _reverberated(scene.other, synthetic_room(random, ROOM_RT60, DISTANT_DIRECT_DB))
    return replace(scene, other=mix(scene.target, distant, DISTANT_DB)[1])


def _pink_noise(scene: Scene, random: Generator) -> Scene:
    count = len(scene.target)
    spectrum = np.fft.rfft(random.standard_normal(count, np.float32))
    hertz = frequencies(count)
    pink = np.fft.irfft(spectrum * (hertz >= 20) / np.sqrt(np.maximum(hertz, 20)), count)
    return replace(scene, other=mix(scene.target, pink.astype(np.float32), NOISE_DB)[1])


def _recorded_noise(noises: list[Samples], scene: Scene, random: Generator) -> Scene:
    noise = noises[random.integers(len(noises))]
    positions = random.integers(len(noise)) + np.arange(len(scene.target))
    level = scene.target.std() * np.float32(10 ** (-NOISE_DB / 20))
    return replace(scene, other=noise.take(positions, mode="wrap") * level)


def _quiet(scene: Scene, _: Generator) -> Scene:
    gain = np.float32(10 ** (-45 / 20)) / np.abs(scene.mixture).max()
    return replace(scene, target=scene.target * gain, other=scene.other * gain)


def conditions(rooms: list[Samples], noises: list[Samples]) -> list[Condition]:
    """List the conditions. Those that need `rooms` or `noises` are left out if there are none."""
    call = [_phone, _phone_reference]
    measured = [partial(_measured_room, rooms)]
    recorded = [partial(_recorded_noise, noises)]
    listed = [
        Condition("Target alone, clean", "alone"),
        Condition("Target alone, a laptop's reference", "alone", [_laptop_reference]),
        Condition("Target alone, down a phone line", "alone", [_phone]),
        Condition("Target alone, a GSM call", "alone", [partial(_phone, codec="gsm")]),
        Condition("Target alone, sampled at 4 kHz", "alone", [_lowest_rate]),
        Condition("Target alone, a room of RT60 0.5 s", "alone", [_room]),
        Condition("Target alone, measured rooms", "alone", measured) if rooms else None,
        Condition("Target alone, a 1 s reference", "alone", [_short_reference]),
        Condition("Two voices, clean", "two voices"),
        Condition("Two voices, a laptop's reference", "two voices", [_laptop_reference]),
        Condition("Two voices, a phone call, enrolled from it", "two voices", call),
        Condition("Two voices, a room of RT60 0.5 s", "two voices", [_room]),
        Condition("Two voices, measured rooms", "two voices", measured) if rooms else None,
        Condition("Pink noise at 5 dB", "disturbed", [_pink_noise]),
        Condition("Pink noise at 5 dB, peaking at -45 dBFS", "disturbed", [_pink_noise, _quiet]),
        Condition("Recorded noise and music at 5 dB", "disturbed", recorded) if noises else None,
        Condition("A distant voice 15 dB down", "disturbed", [_distant_voice]),
        Condition("Target absent, clean", "absent"),
        Condition("Target absent, a phone call, enrolled from it", "absent", call),
    ]
    return [condition for condition in listed if condition]
