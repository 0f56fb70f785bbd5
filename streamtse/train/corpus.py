"""Speech as one tape for each speaker. It is decoded once to disk, as it may outgrow memory."""

import hashlib
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from streamtse import librimix
from streamtse.audio import audio_files, read_model_rate
from streamtse.errors import AudioError
from streamtse.files import staged
from streamtse.runtime.backends.base import Array
from streamtse.tables import read_table

TAPE_RMS = 0.05
TAPES, INDEX = "tapes.f16", "index.json"
Recordings = dict[str, list[Path]]  # by speaker


def find_recordings(speech: Path) -> Recordings:
    """From a folder with a subfolder for each speaker, or from Libri2Mix's metadata."""
    if speech.is_file():
        speakers = librimix.by_speaker(speech, read_table(speech, librimix.COLUMNS))
        return {name: sorted(speakers[name].values()) for name in sorted(speakers)}
    if not speech.is_dir():
        raise AudioError(
            f"There is no {speech}. Give a folder of speakers' folders, or a Libri2Mix list."
        )
    return {path.name: audio_files(path) for path in sorted(speech.iterdir()) if path.is_dir()}


def fingerprint(recordings: Recordings) -> str:
    """The same wherever the speech is moved to."""
    listing = {name: [(x.name, x.stat().st_size) for x in xs] for name, xs in recordings.items()}
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()


def _levelled(path: Path) -> Array:
    x = read_model_rate(path)
    return (x * (TAPE_RMS / x.std()) if len(x) and x.std() else x[:0]).astype(np.float16)


def write_tapes(recordings: Recordings, folder: Path) -> None:
    with staged(folder) as draft, ThreadPoolExecutor() as pool:
        draft.mkdir()
        with (draft / TAPES).open("wb") as file:
            lengths = {
                name: sum(file.write(x.data) // x.itemsize for x in pool.map(_levelled, paths))
                for name, paths in tqdm(recordings.items(), "Reading", disable=None)
            }
        (draft / INDEX).write_text(json.dumps(lengths))


def read_tapes(folder: Path) -> dict[str, Array]:
    lengths = json.loads((folder / INDEX).read_bytes())
    if not any(lengths.values()):
        return {}
    samples = np.asarray(np.memmap(folder / TAPES, np.float16, "r"))
    return dict(
        zip(lengths, np.split(samples, [*itertools.accumulate(lengths.values())]), strict=False)
    )


class Corpus:
    def __init__(
        self, tapes: dict[str, Array], speaker_weights: dict[str, float], device: torch.device
    ) -> None:
        self._tapes, self.device = list(tapes.values()), device
        self.lengths = torch.tensor([len(tape) for tape in self._tapes], device=device)
        factors = [
            next((w for pattern, w in speaker_weights.items() if fnmatch(name, pattern)), 1.0)
            for name in tapes
        ]
        # The root is a compromise between seeing every voice and repeating short tapes.
        self.weights = self.lengths.sqrt() * torch.tensor(factors, device=device)

    def cut(self, speakers: Tensor, offsets: Tensor, count: int) -> Tensor:
        """`count` samples from each speaker's tape, which loops."""
        rows = []
        for speaker, offset in zip(speakers.tolist(), offsets.tolist(), strict=True):
            tape = self._tapes[speaker]
            head = tape[offset % len(tape) :][:count]
            rows.append(np.concatenate([head, np.resize(tape[:count], count - len(head))]))
        return torch.from_numpy(np.array(rows)).to(self.device).float()
