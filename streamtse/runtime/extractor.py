"""A loaded bundle, shared by any number of voices and streams."""

import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from streamtse.chunking import SAMPLE_RATE
from streamtse.errors import AudioError, SettingError, VoiceError
from streamtse.runtime.backends.base import Array, Backend
from streamtse.runtime.backends.choice import load_backend
from streamtse.runtime.chunk_loop import ChunkLoop, starting_state
from streamtse.runtime.passages import Segmenter, WindowLoop, as_published, encoded_reference
from streamtse.runtime.samples import Samples, as_samples, check_rate
from streamtse.runtime.stream import Chunker, Stream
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
        self.backend, manifest = backend, backend.manifest
        self.chunk_ms, self.delay_samples = manifest.chunk_ms, manifest.delay_samples
        self._rereads = manifest.config["family"] == "lauratse"
        self._starts: WeakKeyDictionary[Voice, dict[str, Array]] = WeakKeyDictionary()
        if manifest.untrained:
            warnings.warn(
                "This model is untrained: its weights are only a starting point, so its output "
                "will be noise. Train it first, or export --model lauratse.",
                stacklevel=3,
            )

    def enroll(self, reference: ArrayLike, sample_rate: int = SAMPLE_RATE) -> Voice:
        """Learn a voice from mono float samples of that person speaking alone."""
        voice = Voice(reference, sample_rate)
        self._start(voice)
        return voice

    def open(
        self, voice: Voice, sample_rate: int = SAMPLE_RATE, seed: int = 0, top_k: int | None = None
    ) -> Stream:
        """Start a stream. `top_k` defaults to the model's own; 1 is greedy."""
        samples, loop = (
            self.backend.manifest.chunking.samples,
            WindowLoop if self._rereads else ChunkLoop,
        )
        check_rate(sample_rate)
        process = loop(self.backend, self._start(voice), *self._sampling(seed, top_k)).process
        return Stream(Chunker(process, samples), sample_rate)

    def extract(
        self, mixture: ArrayLike, voice: Voice, sample_rate: int = SAMPLE_RATE, seed: int = 0,
        top_k: int | None = None,
    ) -> Samples:  # fmt: skip
        """Extract from a whole array, and return one of the same length."""
        return np.concatenate([*self.extract_pieces([mixture], voice, sample_rate, seed, top_k)])

    def extract_pieces(
        self, pieces: Iterable[ArrayLike], voice: Voice, sample_rate: int = SAMPLE_RATE,
        seed: int = 0, top_k: int | None = None,
    ) -> Iterator[Samples]:  # fmt: skip
        """Extract from a recording of any length, in bounded memory, with any kind of bundle."""
        if self.chunk_ms:
            stream = self.open(voice, sample_rate, seed, top_k)
        else:
            check_rate(sample_rate)
            segmenter = Segmenter(self.backend, self._start(voice), *self._sampling(seed, top_k))
            stream = Stream(segmenter, sample_rate)
        with stream:
            yield from map(stream.push, pieces)
            yield stream.flush()

    def extract_as_published(
        self, mixture: ArrayLike, reference: ArrayLike, seed: int = 0, top_k: int | None = None
    ) -> Samples:
        """LauraTSE's own procedure, at 16 kHz: it sets the length, and the reference the level."""
        mixture, reference = as_samples(mixture), as_samples(reference)
        if not (mixture.any() and reference.any()):
            raise AudioError("The mixture or the reference is silent. Check how it was saved.")
        return as_published(self.backend, mixture, reference, *self._sampling(seed, top_k))

    def _sampling(self, seed: int, top_k: int | None) -> tuple[int, int]:
        most = self.backend.manifest.top_k
        if top_k is not None and top_k not in range(1, most + 1):
            raise SettingError(f"top_k is {top_k}. This model allows 1 to {most}.")
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise SettingError(f"The seed is {seed!r}. Give a whole number, 0 or more.")
        return seed, top_k or most

    def _start(self, voice: Voice) -> dict[str, Array]:
        if not isinstance(voice, Voice):
            raise VoiceError(
                f"Expected a Voice, but got {type(voice).__name__}. Make one with `enroll`."
            )
        if voice not in self._starts:
            enrol = encoded_reference if self._rereads else starting_state
            length = self.backend.manifest.reference_samples
            self._starts[voice] = enrol(self.backend, voice.samples[-length:])
        return self._starts[voice]
