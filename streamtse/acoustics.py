"""What happens to a voice on its way to us: rooms, microphones, lines, codecs and noise.

Training draws these at random, and `evaluate --conditions` uses fixed ones. All is at 16 kHz.
"""

import io
import zlib
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from streamtse.audio import audio_files, read_model_rate
from streamtse.chunking import SAMPLE_RATE
from streamtse.errors import AudioError
from streamtse.io.tables import read_table
from streamtse.runtime.audio.samples import Samples

# Each codec's container, subtype and sample rate in libsndfile.
CODECS = {
    "mulaw": ("WAV", "ULAW", 8_000),
    "alaw": ("WAV", "ALAW", 8_000),
    "gsm": ("WAV", "GSM610", 8_000),
    "mp3": ("MP3", "MPEG_LAYER_III", 16_000),
    "opus": ("OGG", "OPUS", 16_000),
}
# One place, or one noise, in this many is kept for evaluation.
HELD_OUT_EVERY = 6
PLACES_TABLE = "rooms.csv"
# An impulse response starts this long before its strongest path, and is cut after a second.
LEAD_SAMPLES, MAX_ROOM_SAMPLES = 16, SAMPLE_RATE


def frequencies(samples: int) -> NDArray[np.float32]:
    """The frequency in hertz of each bin of a real FFT of so many samples."""
    return np.arange(samples // 2 + 1, dtype=np.float32) * np.float32(SAMPLE_RATE / samples)


def band_pass(hertz: NDArray[np.float32], low: float, high: float, order: int) -> Samples:
    """The gain of a Butterworth band, whose edges fall by 6 dB an octave for each `order`."""
    octaves = np.log2(np.maximum(hertz, 1))
    outside = np.maximum(float(np.log2(low)) - octaves, octaves - float(np.log2(high)))
    return 1 / np.sqrt(1 + np.exp2(np.minimum(2 * order * outside, 60)))


def synthetic_room(random: np.random.Generator, rt60: float, direct_db: float) -> Samples:
    """An impulse response: a direct path, `direct_db` over a tail of decaying noise."""
    time = np.arange(min(round(rt60 * SAMPLE_RATE), MAX_ROOM_SAMPLES), dtype=np.float32)
    tail = random.standard_normal(len(time), np.float32) * 10 ** (-3 * time / SAMPLE_RATE / rt60)
    tail[: SAMPLE_RATE // 400] = 0  # the first reflection has further to go
    tail *= 10 ** (-direct_db / 20) / np.linalg.norm(tail)
    tail[0] = 1
    return (tail / np.linalg.norm(tail)).astype(np.float32)


def through_codec(samples: Samples, codec: str, compression: float = 0.9) -> Samples:
    """Encode and decode, keeping the level and the timing. `compression` is from 0 to 1."""
    container, subtype, rate = CODECS[codec]
    scale = np.float32(0.5 / max(np.abs(samples).max(), 1e-9))
    file, level = io.BytesIO(), None if container == "WAV" else compression
    narrow = soxr.resample(samples * scale, SAMPLE_RATE, rate)
    soundfile.write(file, narrow, rate, subtype, format=container, compression_level=level)
    file.seek(0)
    with soundfile.SoundFile(file) as coded:
        decoded = soxr.resample(coded.read(coded.frames, "float32"), rate, SAMPLE_RATE)
    whole: Samples = np.pad(decoded, (0, max(len(samples) - len(decoded), 0)))[: len(samples)]
    return whole / scale


def read_rooms(folder: Path, held_out: bool) -> list[Samples]:
    """Impulse responses of unit energy, from the places kept for evaluation or from the others."""
    rooms = []
    for response in _read_side(folder, held_out):
        start = max(int(np.abs(response).argmax()) - LEAD_SAMPLES, 0)
        response = response[start : start + MAX_ROOM_SAMPLES]
        rooms.append(response / np.linalg.norm(response))
    return rooms


def read_noises(folder: Path, held_out: bool) -> list[Samples]:
    """Recordings of unit RMS, from those kept for evaluation or from the others."""
    return [noise / noise.std() for noise in _read_side(folder, held_out)]


def files_of(folder: Path, held_out: bool) -> list[Path]:
    """One side of a folder's split. It depends on names alone, so all runs agree on it."""
    if not folder.is_dir():
        raise AudioError(f"There is no folder {folder}. Check the path.")
    places = {}
    if (table := folder / PLACES_TABLE).is_file():
        places = {row["file"]: row["place"] for _, row in read_table(table, ("file", "place"))}

    def is_held_out(path: Path) -> bool:
        name = path.relative_to(folder).as_posix()
        return zlib.crc32(places.get(name, name).encode(errors="replace")) % HELD_OUT_EVERY == 0

    return [path for path in audio_files(folder) if is_held_out(path) == held_out]


def _read_side(folder: Path, held_out: bool) -> list[Samples]:
    recordings = [x for x in map(read_model_rate, files_of(folder, held_out)) if len(x) and x.std()]
    if not recordings:
        raise AudioError(
            f"{folder} has no audio for {'evaluation' if held_out else 'training'}. About one "
            f"name in {HELD_OUT_EVERY} is kept for evaluation, so add more recordings."
        )
    return recordings
