"""Extracts from one file into another, in memory that does not grow with its length."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from streamtse.audio import AudioFile, audio_writer, read_model_rate
from streamtse.batch.muting import warn_if_muted
from streamtse.chunking import SAMPLE_RATE
from streamtse.errors import AudioError
from streamtse.io.files import check_outputs
from streamtse.runtime.audio.samples import Samples
from streamtse.runtime.extractor import Extractor
from streamtse.runtime.loops.published import check_published_length
from streamtse.runtime.voice import Voice

REMEMBERED_VOICES = 4


@dataclass(frozen=True)
class Options:
    """The options of `streamtse extract` that apply to every file."""

    seed: int = 0
    top_k: int | None = None
    as_published: bool = False
    channel: int | None = None  # of the mixture
    max_attenuation_db: float = math.inf
    residual: bool = False

    def for_streams(self) -> dict[str, Any]:
        """Return the options that are keyword arguments of `Extractor.open`."""
        names = ("seed", "top_k", "max_attenuation_db", "residual")
        return {name: getattr(self, name) for name in names}


class FileExtractor:
    """Extracts from files with one set of options, reusing the model and recent voices."""

    def __init__(self, load: Callable[[], Extractor], options: Options) -> None:
        """Keep `load` for when the files have been checked, since a first export is slow."""
        self.load, self.options = lru_cache(load), options
        self._read_voice = lru_cache(REMEMBERED_VOICES)(Voice.load)

    def __call__(self, mixture: Path, reference: Path, output: Path) -> None:
        """Extract the reference's voice from the mixture file, and write it to `output`."""
        options = self.options
        voice = None if options.as_published else self._read_voice(reference)
        with AudioFile(mixture, options.channel) as source:
            if not source.frames:
                raise AudioError(f"{mixture} holds no samples. Check how it was recorded or saved.")
            check_outputs([output], [mixture, reference])
            rate = source.samplerate if voice else SAMPLE_RATE
            with audio_writer(output, rate, source.subtype) as write:
                extractor = self.load()
                if voice is None:
                    mixed = _read_whole(extractor, "mixture", mixture)
                    enrolment = _read_whole(extractor, "reference", reference)
                    write(
                        extractor.extract_as_published(
                            mixed, enrolment, options.seed, options.top_k
                        )
                    )
                    return
                seconds = source.seconds and math.ceil(source.seconds)
                blocks = tqdm(source.pieces(), "Extracting", seconds, False, unit="s", disable=None)
                for block in self.extract(blocks, voice, rate, str(mixture)):
                    write(block)

    def extract(
        self, blocks: Iterable[Samples], voice: Voice, sample_rate: int, name: str
    ) -> Iterator[Samples]:
        """Yield the extracted audio block by block. `name` labels the recording in warnings."""
        options = self.options.for_streams()
        run = partial(self.load().extract_pieces, voice=voice, sample_rate=sample_rate, **options)
        if self.options.residual:  # which is rightly empty where the target speaks alone
            return run(blocks)
        return warn_if_muted(run, blocks, sample_rate, name)


def _read_whole(extractor: Extractor, role: str, path: Path) -> Samples:
    return read_model_rate(path, partial(check_published_length, extractor.backend, role))
