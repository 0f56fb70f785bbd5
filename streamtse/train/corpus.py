"""Speech as one tape for each speaker. It is decoded once to disk, as it may outgrow memory."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import maximum_filter1d
from tqdm import tqdm

from streamtse.audio import audio_files, read_model_rate
from streamtse.chunking import MEL_HOP
from streamtse.errors import AudioError
from streamtse.io import librimix
from streamtse.io.files import staged
from streamtse.io.tables import read_table
from streamtse.runtime.audio.samples import Samples
from streamtse.runtime.backends.base import Array

TAPE_RMS = 0.05
# Hops under this share of the loud ones' RMS are pauses. Those far from any speech are dropped.
PAUSE_RATIO, PAUSE_MARGIN_HOPS = 0.04, 12
TAPES, INDEX = "tapes.f16", "index.json"
Recordings = dict[str, list[Path]]  # by speaker


def find_recordings(speech: Path) -> Recordings:
    """List each speaker's files, from a folder of speakers' folders or a Libri2Mix list."""
    if speech.is_file():
        speakers = librimix.by_speaker(speech, read_table(speech, librimix.COLUMNS))
        return {name: sorted(speakers[name].values()) for name in sorted(speakers)}
    if not speech.is_dir():
        raise AudioError(
            f"There is no {speech}. Give a folder of speakers' folders, or a Libri2Mix list."
        )
    return {path.name: audio_files(path) for path in sorted(speech.iterdir()) if path.is_dir()}


def fingerprint(recordings: Recordings) -> str:
    """Hash the recordings' names and sizes, which stay the same if the speech is moved."""
    listing = {name: [(x.name, x.stat().st_size) for x in xs] for name, xs in recordings.items()}
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()


def _levelled(path: Path) -> Array:
    """At one level, and with long pauses shortened, so that every crop has speech in it."""
    x = read_model_rate(path)
    hops = x[: len(x) // MEL_HOP * MEL_HOP].reshape(-1, MEL_HOP)
    if not len(hops) or not (rms := hops.std(1)).any():
        return np.zeros(0, np.float16)
    speech = rms >= PAUSE_RATIO * np.percentile(rms, 97)
    x = hops[maximum_filter1d(speech, 2 * PAUSE_MARGIN_HOPS + 1)].ravel()
    return ((x - x.mean()) * (TAPE_RMS / x.std())).astype(np.float16)


def write_tapes(recordings: Recordings, folder: Path) -> None:
    """Decode each speaker's recordings and store them end to end, as that speaker's tape."""
    with staged(folder) as draft, ThreadPoolExecutor() as pool:
        draft.mkdir()
        with (draft / TAPES).open("wb") as file:
            lengths = {
                name: sum(file.write(x.data) // x.itemsize for x in pool.map(_levelled, paths))
                for name, paths in tqdm(recordings.items(), "Reading", disable=None)
            }
        (draft / INDEX).write_text(json.dumps(lengths))


def read_tapes(folder: Path) -> dict[str, Array]:
    """Map each speaker's tape into memory, without reading it."""
    lengths = json.loads((folder / INDEX).read_bytes())
    if not any(lengths.values()):
        return {}
    samples = np.asarray(np.memmap(folder / TAPES, np.float16, "r"))
    return dict(
        zip(lengths, np.split(samples, [*itertools.accumulate(lengths.values())]), strict=False)
    )


class Corpus:
    """Speakers' tapes, in the order of their names, with how often each is drawn."""

    def __init__(self, tapes: dict[str, Array], speaker_weights: dict[str, float]) -> None:
        # Shorter names first, so that numbered speakers of different corpora do not interleave.
        names = sorted(tapes, key=lambda name: (len(name), name))
        self._tapes = [tapes[name] for name in names]
        self.lengths = [len(tape) for tape in self._tapes]
        factors = [
            next((w for pattern, w in speaker_weights.items() if fnmatch(name, pattern)), 1.0)
            for name in names
        ]
        # The root is a compromise between seeing every voice and repeating short tapes.
        self._weights = np.sqrt(self.lengths) * factors

    def draw(
        self, random: np.random.Generator, taken: Sequence[int] = (), within: int | None = None
    ) -> int:
        """Draw a speaker who is not `taken`, if any is left, and `within` so many of the first."""
        weights = self._weights.copy()
        if len(set(taken)) < len(weights):
            weights[list(taken)] = 0
        if within:
            weights[np.abs(np.arange(len(weights)) - taken[0]) > within] = 0
        return int(random.choice(len(weights), p=weights / weights.sum()))

    def cut(self, speaker: int, offset: int, count: int) -> Samples:
        """`count` samples from a speaker's tape, which loops."""
        tape = self._tapes[speaker]
        head = tape[offset % len(tape) :][:count]
        looped = np.concatenate([head, np.resize(tape[: count - len(head)], count - len(head))])
        return torch.from_numpy(looped).float().numpy()  # NumPy widens FP16 several times slower
