"""Writes audio files with libsndfile, so that each is either whole or absent."""

import io
import struct
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import soundfile

from streamtse.errors import AudioError
from streamtse.io.files import staged
from streamtse.io.headers import file_size, read_at, wav_data
from streamtse.runtime.audio.samples import Samples

# Past this, libsndfile's Vorbis encoder crashes the process.
MAX_WRITTEN_FRAMES = 65_536
MAX_WAV_BYTES, MOVED_BYTES = 2**32 - 1, 2**24
# The size of the file, the size of the samples, their count, and the length of an unused table.
DS64 = struct.Struct("<4sIQQQI")


class _CheckedFile(io.FileIO):
    """A file that remembers a failed write, which libsndfile ignores for compressed formats."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return len(data)

    def check(self, path: Path) -> None:
        if self.error:
            raise AudioError(
                f"Cannot write {path} ({self.error.strerror}). Free some space, or name a file on "
                "another disk."
            ) from self.error


@contextmanager
def encoder(
    path: Path, sample_rate: int, container: str, subtype: str, comment: str = ""
) -> Iterator[Callable[[Samples], None]]:
    """Yield a function that appends mono samples. `path` appears only when all is written."""
    # libsndfile calls back into Python to write, and drops any exception raised there. On the main
    # thread, that could be the one by which a signal ends the run.
    with staged(path) as draft, _CheckedFile(draft, "w+") as file, ThreadPoolExecutor(1) as thread:

        def call(function: Callable[..., Any], *arguments: Any) -> Any:
            try:
                return thread.submit(function, *arguments).result()
            except soundfile.LibsndfileError as error:
                raise AudioError(
                    f"Cannot write {path} at {sample_rate} Hz ({error.error_string.rstrip('.')}). "
                    "Name a .wav file, which takes any rate."
                ) from error

        def write(samples: Samples) -> None:
            for start in range(0, len(samples), MAX_WRITTEN_FRAMES):
                call(sound.write, samples[start : start + MAX_WRITTEN_FRAMES])
                file.check(path)

        sound = call(soundfile.SoundFile, file, "w", sample_rate, 1, subtype, None, container)
        try:
            if comment:
                call(setattr, sound, "comment", comment)
            yield write
        finally:
            frames = sound.frames
            call(sound.close)
        if container == "WAV" and not file.error and file_size(file) > MAX_WAV_BYTES:
            _convert_to_rf64(file, frames)
        file.check(path)


def _convert_to_rf64(file: _CheckedFile, frames: int) -> None:
    """Give a WAV file 64-bit lengths, in place. Smaller files stay plain, as more tools read those.

    The length is not known beforehand, so all after the first 12 bytes moves up to make room.
    """
    size, data = file_size(file), wav_data(file)
    assert data is not None
    frame_bytes = int.from_bytes(read_at(file, 32, 2), "little")
    file.seek(data[0] - 4)
    file.write(b"\xff" * 4)
    for end in range(size, 12, -MOVED_BYTES):
        start = max(end - MOVED_BYTES, 12)
        file.seek(start + DS64.size)
        file.write(read_at(file, start, end - start))
    lengths = size + DS64.size - 8, frames * frame_bytes, frames
    file.seek(0)
    file.write(b"RF64\xff\xff\xff\xffWAVE" + DS64.pack(b"ds64", DS64.size - 8, *lengths, 0))
