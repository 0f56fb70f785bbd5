"""Audio as callers hold it, to mono floats and back."""

import os
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np

from streamtse.errors import AudioError, SettingError
from streamtse.runtime.audio.downmix import Downmix
from streamtse.runtime.audio.samples import Samples
from streamtse.runtime.audio.types import Audio
from streamtse.runtime.audio.types import Pcm as Pcm

PCM_TYPES: dict[str, np.dtype[Any]] = {"s16le": np.dtype("<i2"), "f32le": np.dtype("<f4")}
MAX_CHANNELS = 64
# With no count given, a wider array may as well have its channels first.
MAX_EVIDENT_CHANNELS = 8
FULL_SCALE = 32_768
PIECE_SIZE = 2**17


class Packets:
    """One stream's format. Output takes the form of the last packet, in mono."""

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
            raise SettingError(f"pcm is {pcm!r}. Choose {' or '.join(PCM_TYPES)}.")
        if channels and channel is not None and channel >= channels:
            raise SettingError(
                f"There is no channel {channel} among {channels}. They count from 0."
            )
        self._channels, self._downmix, self._pcm = channels, Downmix(channel), PCM_TYPES[pcm]
        self._dtype: np.dtype[Any] = self._pcm if as_bytes else np.dtype(np.float32)
        self._as_bytes, self._partial, self._settled = as_bytes, b"", False

    def read(self, packet: Audio) -> Samples:
        """A packet that is refused leaves no trace."""
        partial = b""
        if isinstance(packet, memoryview) and packet.itemsize > 1:
            packet = np.asarray(packet)
        if as_bytes := isinstance(packet, bytes | bytearray | memoryview):
            data, channels = self._partial + bytes(packet), self._channels or 1
            whole = len(data) - len(data) % (channels * self._pcm.itemsize)
            array, partial = (
                np.frombuffer(data[:whole], self._pcm).reshape(-1, channels),
                data[whole:],
            )
        elif self._partial:
            raise AudioError("The last packet of bytes ended within a frame. Send its rest first.")
        else:
            array = self._framed(packet)
        floats = array * np.float32(1 / FULL_SCALE) if array.dtype.kind == "i" else array
        samples = self._downmix(floats)
        self._partial = partial
        if len(array) or not self._settled:
            self._dtype, self._as_bytes = array.dtype, as_bytes
        if len(array):
            self._channels, self._settled = array.shape[1], True
        return samples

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
        """Convert mono floats to the form of the last packet. Integers saturate."""
        if self._dtype.kind == "i" and len(samples):
            samples = np.rint(samples * FULL_SCALE).clip(-FULL_SCALE, FULL_SCALE - 1)
        output = samples.astype(self._dtype, copy=False)
        return output.tobytes() if self._as_bytes else output

    def _framed(self, packet: Any) -> np.ndarray:
        if isinstance(packet, str | os.PathLike):
            raise AudioError(
                "Expected samples, but got a file's name. Give an array or PCM bytes, or run "
                "`streamtse extract` on the file."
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
