"""The audio that a model's ranges are measured on."""

from pathlib import Path

import numpy as np

from streamtse.audio import audio_files
from streamtse.errors import AudioError
from streamtse.runtime.audio.samples import Samples
from streamtse.runtime.voice import Voice
from streamtse.starter import DEMO_RECORDINGS

MAX_FILES = 8
# The last two mixtures are not speech, but silence and full-scale noise.
EXTREME_ROWS = 2


def calibration_audio(speech: Path | None, samples: int, reference: int) -> tuple[Samples, Samples]:
    """Return mixtures [rows, samples] and references [rows, reference] to calibrate on.

    They are made from the file or folder `speech`, or by default from the demo's recordings.
    """
    files = [DEMO_RECORDINGS / "woman.ogg", DEMO_RECORDINGS / "man.ogg"]
    if speech is not None:
        files = audio_files(speech) if speech.is_dir() else [speech]
    if not files:
        raise AudioError(f"{speech} holds no audio. Give --calibration speech files or a folder.")
    voices = [Voice.load(file).samples for file in files[:: -(-len(files) // MAX_FILES)]]
    pairs = [(voices + voices)[i : i + 2] for i in range(0, len(voices), 2)]
    mixtures = [np.resize(a, samples) + np.resize(b[len(b) // 3 :], samples) for a, b in pairs]
    noise = np.random.default_rng(0).uniform(-1, 1, samples).astype(np.float32)
    mixtures += [np.zeros_like(noise), noise]
    references = [
        np.resize(voices[2 * row % len(voices)], reference) for row in range(len(mixtures))
    ]
    return np.array(mixtures, np.float32), np.array(references, np.float32)
