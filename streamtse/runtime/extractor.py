"""A loaded bundle, shared by any number of voices and streams."""

import os
from pathlib import Path
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from streamtse.chunking import SAMPLE_RATE
from streamtse.errors import SettingError, VoiceError
from streamtse.runtime.backends.base import Array, Backend
from streamtse.runtime.backends.choice import load_backend
from streamtse.runtime.chunk_loop import ChunkLoop, starting_state
from streamtse.runtime.samples import Samples, check_rate
from streamtse.runtime.stream import Stream
from streamtse.runtime.voice import Voice


class Extractor:
    """Extracts one person's voice from a mixture. Threads may share it."""

    def __init__(
        self, bundle: str | os.PathLike[str], device: str = "auto", threads: int | None = None
    ) -> None:
        """Load a folder made by `export-engines`. `threads` defaults to the cores, at most 4."""
        self._adopt(load_backend(Path(bundle), device, threads))

    @classmethod
    def from_backend(cls, backend: Backend) -> Self:
        """Put the chunk loop over any backend: how baselines are timed and parity is checked."""
        extractor = cls.__new__(cls)
        extractor._adopt(backend)
        return extractor

    def _adopt(self, backend: Backend) -> None:
        self.backend = backend
        self.chunk_ms = backend.manifest.chunk_ms
        self.delay_samples = backend.manifest.delay_samples
        self._starts: WeakKeyDictionary[Voice, dict[str, Array]] = WeakKeyDictionary()

    def enroll(self, reference: ArrayLike, sample_rate: int = SAMPLE_RATE) -> Voice:
        """Learn a voice from mono float samples of that person speaking alone."""
        voice = Voice(reference, sample_rate)
        self._start(voice)
        return voice

    def open(
        self, voice: Voice, sample_rate: int = SAMPLE_RATE, seed: int = 0, top_k: int | None = None
    ) -> Stream:
        """Start a stream. `top_k` defaults to the model's own; 1 is greedy."""
        manifest = self.backend.manifest
        check_rate(sample_rate)
        top_k = manifest.top_k if top_k is None else top_k
        if top_k not in range(1, manifest.top_k + 1):
            raise SettingError(f"top_k is {top_k}. This model allows 1 to {manifest.top_k}.")
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise SettingError(f"The seed is {seed!r}. Give a whole number, 0 or more.")
        loop = ChunkLoop(self.backend, self._start(voice), seed, top_k)
        return Stream(loop, manifest.chunking.samples, sample_rate)

    def extract(
        self, mixture: ArrayLike, voice: Voice, sample_rate: int = SAMPLE_RATE, seed: int = 0,
        top_k: int | None = None,
    ) -> Samples:  # fmt: skip
        """Stream a whole array, and return one of the same length."""
        with self.open(voice, sample_rate, seed, top_k) as stream:
            return np.concatenate([stream.push(mixture), stream.flush()])

    def _start(self, voice: Voice) -> dict[str, Array]:
        if not isinstance(voice, Voice):
            raise VoiceError(
                f"Expected a Voice, but got {type(voice).__name__}. Make one with `enroll`."
            )
        if voice not in self._starts:
            self._starts[voice] = starting_state(self.backend, voice.samples)
        return self._starts[voice]
