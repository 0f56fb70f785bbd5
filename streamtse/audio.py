"""Audio files in and out: any rate, any channels, any format that libsndfile knows."""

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
from streamtse.runtime.samples import Samples, check_rate

# For writing, the first subtype is the default. The others are kept if the input has them.
FORMATS = {
    ".wav": ("WAV", ["PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"]),
    ".flac": ("FLAC", ["PCM_16", "PCM_24"]),
    ".ogg": ("OGG", ["VORBIS"]),
    ".opus": ("OGG", ["OPUS"]),
    ".mp3": ("MP3", ["MPEG_LAYER_III"]),
}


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
            super().__init__(source)
        check_rate(self.samplerate)

    def seekable(self) -> bool:
        # Otherwise soundfile seeks after every read, which restarts the MP3 decoder with a glitch.
        return False

    def pieces(self) -> Iterator[Samples]:
        with _decoding(self.label):
            while len(piece := self.read(self.samplerate, "float32", always_2d=True)):
                yield mono(piece, self._channel)

    def whole(self) -> Samples:
        return np.concatenate([np.zeros(0, np.float32), *self.pieces()])


def audio_files(folder: Path) -> list[Path]:
    """Every audio file under `folder`, apart from hidden ones."""
    return sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in FORMATS)


def read_model_rate(path: Path) -> Samples:
    with AudioFile(path) as file:
        return soxr.resample(file.whole(), file.samplerate, SAMPLE_RATE)


@contextmanager
def audio_writer(
    path: Path, sample_rate: int, like: str = ""
) -> Iterator[Callable[[Samples], None]]:
    """Yield a function that appends mono samples. `path` appears only when all is written."""
    if path.suffix.lower() not in FORMATS or path.is_dir():
        raise AudioError(f"Cannot write {path}. Name a file ending in {', '.join(FORMATS)}.")
    container, subtypes = FORMATS[path.suffix.lower()]
    subtype = like if like in subtypes else subtypes[0]
    try:
        with (
            staged(path) as draft,
            soundfile.SoundFile(draft, "w", sample_rate, 1, subtype, format=container) as file,
        ):
            yield file.write
    except soundfile.LibsndfileError as error:
        raise AudioError(
            f"Cannot write {path} at {sample_rate} Hz ({error.error_string.rstrip('.')}). "
            "Check for free space, or name a .wav file."
        ) from error
