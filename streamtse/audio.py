"""Audio files in and out, at any rate and with any channels."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import IO, Self

import numpy as np
import soxr

from streamtse.chunking import SAMPLE_RATE
from streamtse.errors import AudioError
from streamtse.io.headers import OPUS_RATES
from streamtse.runtime.audio.downmix import Downmix
from streamtse.runtime.audio.resampling import Resampler
from streamtse.runtime.audio.samples import NOTHING, Samples

# For writing, the first subtype is the default. The others are kept if the input has them.
FORMATS = {
    ".wav": ("WAV", ["PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"]),
    ".flac": ("FLAC", ["PCM_16", "PCM_24"]),
    ".ogg": ("OGG", ["VORBIS"]),
    ".opus": ("OGG", ["OPUS"]),
    ".mp3": ("MP3", ["MPEG_LAYER_III"]),
}
# What counts as a recording in a folder. A file that is named directly is known by its content.
RECORDINGS = {
    *FORMATS,
    *(".aac", ".ac3", ".aif", ".aifc", ".aiff", ".amr", ".ape", ".au", ".caf", ".m4a", ".m4b"),
    *(".mka", ".mp2", ".oga", ".rf64", ".sph", ".w64", ".weba", ".wma", ".wv"),
    *(".3gp", ".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"),
}
PCM_SUBTYPES = {"pcm_s32": "PCM_32", "pcm_f32": "FLOAT", "pcm_f64": "DOUBLE"}
# Past this, libsndfile's Vorbis encoder crashes the process.
MAX_VORBIS_RATE = 192_000


class AudioFile:
    """A file's main audio track, read once from start to end as mono."""

    def __init__(
        self, source: Path | IO[bytes], channel: int | None = None, label: str = "the reference"
    ) -> None:
        from streamtse.io.decoding import Decoder

        if isinstance(source, Path) and not source.is_file():
            raise AudioError(f"There is no file {source}. Check the path.")
        self.label, self._channel = str(source) if isinstance(source, Path) else label, channel
        with ExitStack() as opened:
            file = opened.enter_context(source.open("rb")) if isinstance(source, Path) else source
            file.seek(0)
            decoder = Decoder(file, self.label)
            opened.callback(decoder.close)
            # Only decoded audio has a sure rate: an AAC header, for one, may give half of it.
            blocks = decoder.blocks()
            first = next(blocks, (NOTHING[:, None], SAMPLE_RATE))
            self._opened = opened.pop_all()
        self._blocks = itertools.chain([first], blocks)
        self.samplerate, self.comment = decoder.original_rate or first[1], decoder.comment
        deep = "PCM_24" if decoder.sample_format.startswith("s32") else "PCM_16"
        self.subtype = PCM_SUBTYPES.get(decoder.codec[:7], deep)
        # The stated length, if any. Joined files hold more than they state.
        self.seconds = decoder.stated_seconds
        # The same in frames, for a check before reading. It is 0 only if there is no audio.
        self.frames = len(first[0]) and max(round((self.seconds or 0) * self.samplerate), 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._opened.close()

    def pieces(self, check: Callable[[float], None] = lambda _: None) -> Iterator[Samples]:
        """Yield up to a second at a time. `check` may refuse a length: as stated, then as read."""
        check(self.seconds or 0)
        frames = 0
        for samples in self._mono():
            for start in range(0, len(samples), self.samplerate):
                piece = samples[start : start + self.samplerate]
                check((frames := frames + len(piece)) / self.samplerate)
                yield piece

    def whole(self, check: Callable[[float], None] = lambda _: None) -> Samples:
        """Return the whole recording as mono samples. `check` is given the seconds read so far."""
        return np.concatenate([NOTHING, *self.pieces(check)])

    def _mono(self) -> Iterator[Samples]:
        """Yield blocks at the file's rate, even where a joined file has another."""
        for (rate, _), blocks in itertools.groupby(self._blocks, lambda x: (x[1], x[0].shape[1])):
            downmix, resample = Downmix(self._channel), Resampler(rate, self.samplerate)
            yield from (resample(downmix(frames)) for frames, _ in blocks if len(frames))
            yield resample(NOTHING, True)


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
    """List the recordings under a folder, judged by their suffixes."""
    return [path for path in visible_files(folder) if path.suffix.lower() in RECORDINGS]


def read_model_rate(path: Path, check: Callable[[float], None] = lambda _: None) -> Samples:
    """Read a recording as 16 kHz mono samples. `check` is given the seconds read so far."""
    with AudioFile(path) as file:
        samples, rate = file.whole(check), file.samplerate
    return samples if rate == SAMPLE_RATE else soxr.resample(samples, rate, SAMPLE_RATE)


def audio_writer(
    path: Path, sample_rate: int, like: str = ""
) -> AbstractContextManager[Callable[[Samples], None]]:
    """Yield a function that appends mono samples. `path` appears only when all is written."""
    from streamtse.io.encoding import encoder

    if path.suffix.lower() not in FORMATS or path.is_dir():
        raise AudioError(f"Cannot write {path}. Name a file ending in {', '.join(FORMATS)}.")
    container, subtypes = FORMATS[path.suffix.lower()]
    subtype = like if like in subtypes else subtypes[0]
    if {"VORBIS": sample_rate > MAX_VORBIS_RATE, "OPUS": sample_rate not in OPUS_RATES}.get(
        subtype
    ):
        raise AudioError(f"{path.suffix} cannot hold {sample_rate} Hz. Name a .wav or .flac file.")
    return encoder(path, sample_rate, container, subtype)
