"""Seeded, speech-like test signals, so that checks and benchmarks need no audio files."""

import numpy as np

from streamtse.chunking import SAMPLE_RATE
from streamtse.runtime.audio.samples import Samples

SYLLABLE_SAMPLES = 3_200
FORMANT_RANGES_HZ = ((300, 800), (900, 2_200), (2_400, 3_200))
PITCHES_HZ = (120.0, 210.0)


def babble(samples: int, pitch_hz: float, seed: int) -> Samples:
    """Synthesise speech-like audio [samples]: a gliding pitch, three formants and some pauses."""
    random = np.random.default_rng(seed)
    hertz = np.fft.rfftfreq(SYLLABLE_SAMPLES, 1 / SAMPLE_RATE)
    syllables = []
    for _ in range(samples // SYLLABLE_SAMPLES + 1):
        start, end = pitch_hz * random.uniform(0.9, 1.15, 2)
        pitch = np.linspace(start, end, SYLLABLE_SAMPLES)
        buzz = np.cumsum(pitch / SAMPLE_RATE) % 1 - 0.5 + random.normal(0, 0.02, SYLLABLE_SAMPLES)
        formants = np.array([random.uniform(*span) for span in FORMANT_RANGES_HZ])[:, None]
        response = (1 / (1 + ((hertz - formants) / 120) ** 2)).sum(0)
        sound = np.fft.irfft(np.fft.rfft(buzz) * response) * np.hanning(SYLLABLE_SAMPLES) ** 0.5
        syllables.append(sound / sound.std() * random.choice([0, 0.03, 0.05, 0.05, 0.08, 0.08]))
    return (np.concatenate(syllables)[:samples] + random.normal(0, 3e-4, samples)).astype(
        np.float32
    )


def synthetic_case(samples: int, seed: int = 0) -> tuple[Samples, Samples]:
    """Return a mixture [samples] of a low and a high voice, and a 4 s reference of the low one."""
    low, high = (babble(samples, pitch, 3 * seed + i) for i, pitch in enumerate(PITCHES_HZ))
    return low + high, babble(4 * SAMPLE_RATE, PITCHES_HZ[0], 3 * seed + 2)
