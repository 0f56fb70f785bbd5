"""A LibriSpeech-style folder, held in memory as one tape of speech for each speaker."""

from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from streamtse.audio import audio_files, read_model_rate
from streamtse.errors import AudioError
from streamtse.runtime.samples import Samples

TAPE_RMS = 0.05


def _read_tape(speaker: Path) -> Samples:
    recordings = map(read_model_rate, audio_files(speaker))
    levelled = [x * (TAPE_RMS / x.std()) for x in recordings if len(x) and x.std()]
    return np.concatenate([np.zeros(0, np.float32), *levelled])


def read_tapes(folder: Path, min_samples: int) -> dict[str, Samples]:
    """Join each SPEAKER/ folder's recordings, leaving out speakers with too little speech."""
    if not folder.is_dir():
        raise AudioError(f"There is no folder {folder}. Give one with a subfolder per speaker.")
    speakers = sorted(path for path in folder.iterdir() if path.is_dir())
    with ThreadPoolExecutor() as pool:
        tapes = list(tqdm(pool.map(_read_tape, speakers), "Reading", len(speakers), disable=None))
    return {
        speaker.name: tape
        for speaker, tape in zip(speakers, tapes, strict=True)
        if len(tape) >= min_samples
    }


class Corpus:
    """Tapes on the training device, so that a batch is cut without leaving it."""

    def __init__(
        self, tapes: dict[str, Samples], speaker_weights: dict[str, float], device: torch.device
    ) -> None:
        self.samples = torch.cat([torch.from_numpy(x).to(device).half() for x in tapes.values()])
        self.lengths = torch.tensor([len(tape) for tape in tapes.values()], device=device)
        self.starts = self.lengths.cumsum(0) - self.lengths
        factors = [
            next((w for pattern, w in speaker_weights.items() if fnmatch(name, pattern)), 1.0)
            for name in tapes
        ]
        # The root is a compromise between seeing every voice and repeating short tapes.
        self.weights = self.lengths.sqrt() * torch.tensor(factors, device=device)

    def cut(self, speakers: Tensor, offsets: Tensor, count: int) -> Tensor:
        """`count` samples from each speaker's tape, which loops."""
        index = offsets[:, None] + torch.arange(count, device=offsets.device)
        index = index % self.lengths[speakers, None] + self.starts[speakers, None]
        return self.samples[index].float()
