"""Audio files in and out: any rate, any channels, any format that libsndfile knows."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import soundfile
import soxr

from streamtse.chunking import SAMPLE_RATE
from streamtse.errors import AudioError
from streamtse.files import staged
from streamtse.runtime.packets import mono
from streamtse.runtime.samples import NOTHING, Samples, check_rate

# For writing, the first subtype is the default. The others are kept if the input has them.
FORMATS = {
    ".wav": ("WAV", ["PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"]),
    ".flac": ("FLAC", ["PCM_16", "PCM_24"]),
    ".ogg": ("OGG", ["VORBIS"]),
    ".opus": ("OGG", ["OPUS"]),
    ".mp3": ("MP3", ["MPEG_LAYER_III"]),
}
UNKNOWN_FRAMES = 2**63 - 1
OPUS_RATES = (8_000, 12_000, 16_000, 24_000, 48_000)
# Past either of these, libsndfile's Vorbis encoder crashes the process.
MAX_VORBIS_RATE, MAX_WRITTEN_FRAMES = 192_000, 65_536


@contextmanager
def _decoding(path: str) -> Iterator[None]:
    try:
        yield
    except (soundfile.LibsndfileError, TypeError) as error:  # TypeError: .raw has no header
        cause = getattr(error, "error_string", str(error)).rstrip(".")
        raise AudioError(
            f"Cannot decode {path} ({cause}). Give a whole WAV, FLAC, Ogg or MP3 file; "
            "ffmpeg converts other formats."
        ) from error


class AudioFile(soundfile.SoundFile):
    """A file read once from start to end, as mono."""

    def __init__(
        self, source: Path | IO[bytes], channel: int | None = None, label: str = "the reference"
    ) -> None:
        if isinstance(source, Path) and not source.is_file():
            raise AudioError(f"There is no file {source}. Check the path.")
        self.label, self._channel = str(source) if isinstance(source, Path) else label, channel
        with _decoding(self.label):
            super().__init__(os.fsencode(source) if isinstance(source, Path) else source)
        check_rate(self.samplerate)

    def seekable(self) -> bool:
        # Otherwise soundfile seeks after every read, which restarts the MP3 decoder with a glitch.
        return False

    @property
    def seconds(self) -> float | None:
        """None where the file was written to a pipe, and so does not say."""
        return None if self.frames == UNKNOWN_FRAMES else self.frames / self.samplerate

    def pieces(self, check: Callable[[float], None] = lambda _: None) -> Iterator[Samples]:
        """A second at a time. `check` may refuse a length: as stated, then as read so far."""
        check(self.seconds or 0)
        frames = 0
        with _decoding(self.label):
            while len(piece := self.read(self.samplerate, "float32", always_2d=True)):
                check((frames := frames + len(piece)) / self.samplerate)
                yield mono(piece, self._channel)

    def whole(self, check: Callable[[float], None] = lambda _: None) -> Samples:
        return np.concatenate([NOTHING, *self.pieces(check)])


def visible_files(folder: Path) -> list[Path]:
    """Every file under `folder` that is not hidden, through links too."""
    files, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(Path(parent).resolve())
        unseen = (name for name in sorted(folders) if Path(parent, name).resolve() not in seen)
        folders[:] = [name for name in unseen if not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(files)


def audio_files(folder: Path) -> list[Path]:
    return [path for path in visible_files(folder) if path.suffix.lower() in FORMATS]


def read_model_rate(path: Path, check: Callable[[float], None] = lambda _: None) -> Samples:
    with AudioFile(path) as file:
        return soxr.resample(file.whole(check), file.samplerate, SAMPLE_RATE)


@contextmanager
def audio_writer(
    path: Path, sample_rate: int, like: str = ""
) -> Iterator[Callable[[Samples], None]]:
    """Yield a function that appends mono samples. `path` appears only when all is written."""
    if path.suffix.lower() not in FORMATS or path.is_dir():
        raise AudioError(f"Cannot write {path}. Name a file ending in {', '.join(FORMATS)}.")
    container, subtypes = FORMATS[path.suffix.lower()]
    subtype = like if like in subtypes else subtypes[0]
    if {"VORBIS": sample_rate > MAX_VORBIS_RATE, "OPUS": sample_rate not in OPUS_RATES}.get(
        subtype
    ):
        raise AudioError(f"{path.suffix} cannot hold {sample_rate} Hz. Name a .wav or .flac file.")
    try:
        with (
            staged(path) as draft,
            soundfile.SoundFile(
                os.fsencode(draft), "w", sample_rate, 1, subtype, format=container
            ) as file,
        ):

            def write(samples: Samples) -> None:
                for start in range(0, len(samples), MAX_WRITTEN_FRAMES):
                    file.write(samples[start : start + MAX_WRITTEN_FRAMES])

            yield write
    except soundfile.LibsndfileError as error:
        raise AudioError(
            f"Cannot write {path} at {sample_rate} Hz ({error.error_string.rstrip('.')}). "
            "Name a .wav file, which takes any rate, and check for free space."
        ) from error
