"""Audio as callers hold it, to mono floats and back."""

import itertools
import os
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np

from streamtse.chunking import SAMPLE_RATE
from streamtse.errors import AudioError, SettingError
from streamtse.runtime.audio import g711
from streamtse.runtime.audio.downmix import Downmix
from streamtse.runtime.audio.samples import NOTHING, Samples, check_amplitude, check_rate
from streamtse.runtime.audio.types import Audio
from streamtse.runtime.audio.types import Pcm as Pcm

PCM_TYPES: dict[str, np.dtype[Any]] = {
    "s16le": np.dtype("<i2"),
    "f32le": np.dtype("<f4"),
    **dict.fromkeys(g711.SUBTYPES, np.dtype(np.uint8)),
}
MAX_CHANNELS = 64
# With no count given, a wider array may as well have its channels first.
MAX_EVIDENT_CHANNELS = 8
FULL_SCALE = 32_768
PIECE_SIZE = 2**17


def rate_or_default(sample_rate: int | None, pcm: str = "s16le") -> int:
    """Check a sample rate. None means 8 kHz for a telephone's formats, and otherwise 16 kHz."""
    if sample_rate is None:
        return g711.TELEPHONE_RATE if pcm in g711.SUBTYPES else SAMPLE_RATE
    check_rate(sample_rate)
    return int(sample_rate)


class Packets:
    """Converts one stream's packets, arrays or PCM bytes, to mono floats, and its output back.

    It buffers packets between `admit` and `drain`. Output has the format of the last packet.
    """

    def __init__(
        self,
        channels: int | None = None,
        channel: int | None = None,
        pcm: str = "s16le",
        as_bytes: bool = False,
    ) -> None:
        for name, value, least in (("channels", channels, 1), ("channel", channel, 0)):
            if value is not None and not (
                isinstance(value, Integral) and least <= value <= MAX_CHANNELS
            ):
                raise SettingError(f"{name} is {value!r}. Choose {least} to {MAX_CHANNELS}.")
        if pcm not in PCM_TYPES:
            raise SettingError(f"pcm is {pcm!r}. Choose from {', '.join(PCM_TYPES)}.")
        if channels and channel is not None and channel >= channels:
            raise SettingError(
                f"There is no channel {channel} among {channels}. They count from 0."
            )
        self._channels, self._downmix, self._pcm = channels, Downmix(channel), PCM_TYPES[pcm]
        # Until a packet shows its format. Only a caller who sends bytes would choose another `pcm`.
        as_bytes = as_bytes or pcm != "s16le"
        self._dtype: np.dtype[Any] = self._pcm if as_bytes else np.dtype(np.float32)
        self._as_bytes, self._partial, self._settled = as_bytes, b"", False
        self._g711 = g711.tables(pcm) if pcm in g711.SUBTYPES else None
        self._used_channels = slice(None) if channel is None else channel
        self._waiting: list[np.ndarray] = []
        self.waiting_frames = 0

    def read(self, packet: Audio) -> Samples:
        """Return a packet as mono floats. One that is refused leaves no trace."""
        self.admit(packet)
        return self.drain()

    def admit(self, packet: Audio) -> None:
        """Check a packet and keep it. Converting many small ones at once costs far less."""
        partial = b""
        if isinstance(packet, memoryview) and packet.itemsize > 1:
            packet = np.asarray(packet)
        if as_bytes := isinstance(packet, (bytes, bytearray, memoryview)):
            data, channels = self._partial + bytes(packet), self._channels or 1
            frames, surplus = divmod(len(data), channels * self._pcm.itemsize)
            array = np.ndarray((frames, channels), self._pcm, data)
            partial = data[len(data) - surplus :]
        elif self._partial:
            raise AudioError("The last packet of bytes ended within a frame. Send its rest first.")
        else:
            array = self._framed(packet).copy()  # the caller may reuse its buffer
        if not self._settled:
            self._downmix(np.zeros((0, array.shape[1])))  # refuses a channel that is not there
        if len(array) and array.dtype.kind == "f":
            check_amplitude(array[:, self._used_channels])
        self._partial = partial
        if len(array) or not self._settled:
            self._dtype, self._as_bytes = array.dtype, as_bytes
        if len(array):
            self._channels, self._settled = array.shape[1], True
            self._waiting.append(array)
            self.waiting_frames += len(array)

    def drain(self) -> Samples:
        """Return the packets that have been admitted since the last call, as mono floats."""
        waiting, self._waiting, self.waiting_frames = self._waiting, [], 0
        runs = (np.concatenate(list(x)) for _, x in itertools.groupby(waiting, lambda x: x.dtype))
        return np.concatenate([NOTHING, *(self._downmix(self._as_floats(x)) for x in runs)])

    def read_in_pieces(self, audio: Audio) -> Iterator[Samples]:
        """Read a long recording a piece at a time, so that it is never copied whole."""
        whole: Any
        if isinstance(audio, bytes | bytearray | memoryview) and memoryview(audio).itemsize == 1:
            whole, step = memoryview(audio), PIECE_SIZE
        else:
            whole = self._framed(audio)
            self._channels, step = whole.shape[1], PIECE_SIZE // whole.shape[1]
        for start in range(0, len(whole), step):
            yield self.read(whole[start : start + step])

    def write(self, samples: Samples) -> Any:
        """Return mono floats in the form of the last packet. Integers saturate."""
        output: np.ndarray = samples
        if self._dtype.kind != "f" and len(samples):
            output = np.rint(samples * FULL_SCALE).clip(-FULL_SCALE, FULL_SCALE - 1)
            if self._g711 and self._dtype.kind == "u":
                output = self._g711.codes.take(output.astype(np.int16).view(np.uint16))
        output = output.astype(self._dtype, copy=False)
        return output.tobytes() if self._as_bytes else output

    def _as_floats(self, array: np.ndarray) -> np.ndarray:
        if self._g711 and array.dtype.kind == "u":
            array = self._g711.values.take(array)
        return array * np.float32(1 / FULL_SCALE) if array.dtype.kind == "i" else array

    def _framed(self, packet: Any) -> np.ndarray:
        if not isinstance(packet, np.ndarray) and isinstance(packet, str | os.PathLike):
            raise AudioError(
                "Expected samples, but got a file's name or other text. Give an array or PCM "
                "bytes: decode base64 first, and for a file, run `streamtse extract`."
            )
        try:
            array = np.asarray(packet)
        except ValueError as error:
            raise AudioError("The audio is a ragged list. Give one array of samples.") from error
        if array.dtype.kind != "f" and array.dtype.str[1:] != "i2":
            raise AudioError(
                f"The full scale of {array.dtype} audio is not known. Give floats from -1 to 1, "
                "int16, or PCM bytes."
            )
        frames = array[:, None] if array.ndim == 1 else array
        if frames.ndim == 2:
            length, width = frames.shape
            evident = width == 1 or 1 < width <= min(length - 1, MAX_EVIDENT_CHANNELS)
            if width == self._channels or (evident and not (self._channels and length)):
                return frames
        raise AudioError(
            f"Audio of shape {array.shape} is ambiguous here. Give (frames,) for mono or (frames, "
            f"{self._channels or 'channels'}), transposing it if its channels come first; "
            "`channels=` states their count."
        )
