"""Packets of any size in, the target's voice out."""

import math
import threading
from collections.abc import Callable
from numbers import Real
from typing import Generic, Protocol, Self, cast, overload

import numpy as np
from numpy.typing import NDArray

from streamtse.chunking import SAMPLE_RATE
from streamtse.errors import SettingError, StreamClosedError
from streamtse.runtime.attributes import CheckedAttributes
from streamtse.runtime.audio.blend import Blend
from streamtse.runtime.audio.packets import Packets
from streamtse.runtime.audio.resampling import Resampler, most_held_seconds
from streamtse.runtime.audio.samples import NOTHING, Samples, check_rate
from streamtse.runtime.audio.types import Audio, Flushed, Output, Sample
from streamtse.runtime.forking import repair_after_fork


class Cutter(Protocol):
    """Cuts audio at the model's rate into what the model reads. As much comes out as goes in."""

    activities: list[float]

    def completes_chunk(self, samples: int) -> bool:
        """Return whether feeding this many more samples would run the model."""

    def feed(self, samples: Samples) -> Samples:
        """Take 16 kHz samples, and return the output that is ready."""

    def finish(self) -> Samples:
        """Return the rest of the output."""

    def close(self) -> None:
        """Release what the stream holds, and drop the rest of the output."""


def check_attenuation(decibels: float) -> float:
    """Return a limit on attenuation as a float. Refuse one that is negative or not a number."""
    if not (isinstance(decibels, Real) and float(decibels) >= 0):
        raise SettingError(f"max_attenuation_db is {decibels!r}. Give 0 or more, or math.inf.")
    return float(decibels)


class Stream(CheckedAttributes, Generic[Flushed]):  # noqa: UP046 (see Flushed)
    """One live extraction, made by `Extractor.open`."""

    _how_to_change = (
        "Only bypass and max_attenuation_db can change. For another voice or format, open "
        "another stream."
    )
    _max_attenuation_db: float

    def __init__(
        self,
        begin: Callable[[], Cutter],
        model_delay: int,
        sample_rate: int,
        packets: Packets,
        max_attenuation_db: float = math.inf,
    ) -> None:
        check_rate(sample_rate)
        self._sample_rate, self._bypass = sample_rate, False
        self.max_attenuation_db = max_attenuation_db
        self._activity = 0.0
        self._activities: list[float] = []
        self._model_delay, self._packets, self._lock = model_delay, packets, threading.RLock()
        self._to_model = Resampler(sample_rate, SAMPLE_RATE)
        self._from_model = Resampler(SAMPLE_RATE, sample_rate)
        self._blend = Blend(sample_rate)
        self._cutter: Cutter | None = begin()  # last, so that a refused setting takes no slot
        repair_after_fork(self)

    @property
    def sample_rate(self) -> int:
        """The rate of both the input and the output, in hertz."""
        return self._sample_rate

    @property
    def activity(self) -> float:
        """The share of the latest chunk's power that was kept, from 0 to 1."""
        return self._activity

    @property
    def activities(self) -> list[float]:
        """The activity of each chunk that the last `push` or `flush` finished."""
        return self._activities

    @property
    def bypass(self) -> bool:
        """Whether the input is returned as it came, with the same delay."""
        return self._bypass

    @bypass.setter
    def bypass(self, enabled: bool) -> None:
        if not (isinstance(enabled, Real | np.bool_) and enabled in (0, 1)):
            raise SettingError(f"bypass is {enabled!r}. Give True or False.")
        self._bypass = bool(enabled)

    @property
    def delay_seconds(self) -> float:
        """The most audio that the stream ever holds back. Time to compute comes on top."""
        rates = self.sample_rate, SAMPLE_RATE
        held = most_held_seconds(*rates) + most_held_seconds(*rates[::-1])
        return self._model_delay / SAMPLE_RATE + held

    @property
    def max_attenuation_db(self) -> float:
        """The most that any sound is turned down by. It may be set while the stream runs."""
        return self._max_attenuation_db

    @max_attenuation_db.setter
    def max_attenuation_db(self, decibels: float) -> None:
        self._max_attenuation_db = check_attenuation(decibels)

    @overload
    def push(self, packet: NDArray[Sample]) -> NDArray[Sample]: ...

    @overload
    def push(self, packet: bytes | bytearray) -> bytes: ...

    @overload
    def push(self, packet: Audio) -> Output: ...

    def push(self, packet: Audio) -> Output:
        """Return the output that is ready, which may be empty, in the packet's own form."""
        with self._lock:
            return self._run(self._admit(packet))

    def flush(self) -> Flushed:
        """End the stream and return the rest: as many samples have now come out as went in."""
        with self._lock, self:
            cutter = self._open_cutter()
            rest = np.concatenate([cutter.feed(self._to_model(NOTHING, True)), cutter.finish()])
            # Resampling there and back rounds the length twice.
            output = self._from_model(rest, True)[: self._blend.owed]
            output = np.pad(output, (0, self._blend.owed - len(output)))
            return cast(Flushed, self._emit(cutter, output))

    def close(self) -> None:
        """Give the stream's place back. Audio that `flush` has not drained is dropped."""
        cutter, self._cutter = self._cutter, None
        if cutter:
            cutter.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _after_fork(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:  # a thread of the parent was part of the way through a chunk
            self._lock = threading.RLock()
            self.close()

    def _open_cutter(self) -> Cutter:
        if self._cutter is None:
            raise StreamClosedError(
                "This stream has been flushed or closed. Open another with `Extractor.open`."
            )
        return self._cutter

    def _admit(self, packet: Audio) -> Samples:
        """The quick half of `push`: a packet, checked and brought to the model's rate."""
        self._open_cutter()
        self._blend.remember(samples := self._packets.read(packet))
        return self._to_model(samples)

    def _run(self, samples: Samples) -> Output:
        with self._lock:
            cutter = self._open_cutter()
            try:
                return self._emit(cutter, self._from_model(cutter.feed(samples)))
            except BaseException:
                self.close()  # its state is now part of the way through a chunk
                raise

    def _emit(self, cutter: Cutter, wet: Samples) -> Output:
        self._activities, cutter.activities = cutter.activities, []
        self._activity = self._activities[-1] if self._activities else self._activity
        share = 1.0 if self.bypass else 10 ** (-self._max_attenuation_db / 20)
        return self._packets.write(self._blend(wet, share))
