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
from streamtse.runtime.audio.high_band import HighBand
from streamtse.runtime.audio.packets import Packets
from streamtse.runtime.audio.queue import SampleQueue
from streamtse.runtime.audio.resampling import Resampler
from streamtse.runtime.audio.samples import NOTHING, Block, Samples
from streamtse.runtime.audio.types import Audio, Flushed, Output, Sample
from streamtse.runtime.enrolment import Enrolment
from streamtse.runtime.forking import repair_after_fork
from streamtse.runtime.lag import Lag
from streamtse.runtime.voice import Voice


class ModelRunner(Protocol):
    """The part of a stream that buffers 16 kHz samples and runs the model on them.

    `Chunker` does so in live chunks, and `Segmenter` in offline segments. After `finish`, as many
    samples have come out as went in.
    """

    activities: list[float]  # of each chunk that has run since the stream last emptied this

    def completes_chunk(self, samples: int) -> bool:
        """Return whether feeding this many more samples would run the model."""

    def feed(self, samples: Samples) -> list[Block]:
        """Take in samples, and return the output that they complete."""

    def finish(self) -> list[Block]:
        """Run the model on the samples that are left, and return the rest of the output."""

    def close(self) -> None:
        """Release what the stream holds, and drop the rest of the output."""


def check_attenuation(decibels: float) -> float:
    """Return a limit on attenuation as a float. Refuse one that is negative or not a number."""
    if not (isinstance(decibels, Real) and float(decibels) >= 0):
        raise SettingError(f"max_attenuation_db is {decibels!r}. Give 0 or more, or math.inf.")
    return float(decibels)


def _check_switch(name: str, enabled: bool) -> bool:
    if not (isinstance(enabled, Real | np.bool_) and enabled in (0, 1)):
        raise SettingError(f"{name} is {enabled!r}. Give True or False.")
    return bool(enabled)


class Stream(CheckedAttributes, Generic[Flushed]):  # noqa: UP046 (see Flushed)
    """One live extraction, made by `Extractor.open`."""

    _how_to_change = (
        "Only voice, bypass, residual and max_attenuation_db can change. For anything else, open "
        "another stream."
    )
    _max_attenuation_db: float
    _residual: bool

    def __init__(
        self,
        begin: Callable[[], ModelRunner],
        model_delay: int,
        sample_rate: int,
        packets: Packets,
        max_attenuation_db: float = math.inf,
        residual: bool = False,
        *,
        generative: bool = True,
        enrolment: Enrolment | None = None,
        lag: Lag | None = None,
    ) -> None:
        self._sample_rate, self._generative = sample_rate, generative
        self._enrolment, self._lag = enrolment or Enrolment(), lag or Lag()
        self._bypass, self._passthrough = False, False
        self.max_attenuation_db, self.residual = max_attenuation_db, residual
        self._activity = 0.0
        self._activities: list[float] = []
        self._model_delay, self._packets, self._lock = model_delay, packets, threading.RLock()
        self._to_model = Resampler(sample_rate, SAMPLE_RATE)
        self._from_model = Resampler(SAMPLE_RATE, sample_rate)
        has_high_band = sample_rate > SAMPLE_RATE and not generative
        self._high_band = HighBand(sample_rate) if has_high_band else None
        self._dry, self._blend = SampleQueue(), Blend(sample_rate)
        self._runner: ModelRunner | None = begin()  # last, so that a refused setting takes no slot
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
        self._bypass = _check_switch("bypass", enabled)

    @property
    def residual(self) -> bool:
        """Whether the output is everyone but the target: the input, less the target's voice."""
        return self._residual

    @residual.setter
    def residual(self, enabled: bool) -> None:
        if _check_switch("residual", enabled) and self._generative:
            raise SettingError(
                "This model makes speech anew, so its output cannot be subtracted from the "
                "mixture. For the residual, use a model that filters, such as the starter."
            )
        self._residual = bool(enabled)

    @property
    def voice(self) -> Voice | None:
        """The voice that is kept, or None while audio passes through and the stream listens.

        A new one fades in at the start of the next chunk that runs.
        """
        return self._enrolment.voice

    @voice.setter
    def voice(self, voice: Voice | None) -> None:
        self._enrolment.set_voice(voice)

    @property
    def late_chunks(self) -> int:
        """How many chunks were done only after the next would have arrived in real time."""
        return self._lag.late_chunks

    @property
    def skipped_chunks(self) -> int:
        """How many chunks passed through unprocessed, to keep within `max_lag_seconds`."""
        return self._lag.skipped_chunks

    @property
    def lag_seconds(self) -> float:
        """How far the model is behind audio that arrives in real time. It is 0 if it keeps up."""
        return self._lag.seconds

    @property
    def delay_seconds(self) -> float:
        """The most audio that the stream ever holds back. Time to compute comes on top."""
        held = self._to_model.held_seconds + self._from_model.held_seconds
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
            return self._run() if self._admit(packet) else self._packets.write(NOTHING)

    def enroll(self) -> Voice:
        """Enrol now from the latest speech, on a stream that has no voice. Return the new voice."""
        with self._lock:
            self._open_runner()
            return self._enrolment.enroll()

    def flush(self) -> Flushed:
        """End the stream and return the rest: as many samples have now come out as went in."""
        with self._lock, self:
            return cast(Flushed, self._run(last=True))

    def close(self) -> None:
        """Give the stream's place back. Audio that `flush` has not drained is dropped."""
        runner, self._runner = self._runner, None
        if runner:
            runner.close()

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

    def _open_runner(self) -> ModelRunner:
        if self._runner is None:
            raise StreamClosedError(
                "This stream has been flushed or closed. Open another with `Extractor.open`."
            )
        return self._runner

    def _admit(self, packet: Audio) -> bool:
        """The quick half of `push`: check a packet and keep it. Return whether to `_run`."""
        runner = self._open_runner()
        self._packets.admit(packet)
        if self._activities:
            self._activities = []
        return runner.completes_chunk(self._to_model.most_output(self._packets.waiting_frames))

    def _run(self, last: bool = False) -> Output:
        """Put the waiting packets through the model, and return what is ready."""
        with self._lock:
            runner = self._open_runner()
            try:
                self._dry.add(dry := self._packets.drain())
                model_input = self._to_model(dry, last)
                if self._high_band:
                    self._high_band.model_input.add(model_input)
                blocks = runner.feed(model_input) + (runner.finish() if last else [])
                output = [self._emit(block) for block in blocks]
                if last:  # Resampling there and back rounds the length twice.
                    rest = self._from_model(NOTHING, True)[: (owed := len(self._dry))]
                    output.append(self._mix(np.pad(rest, (0, owed - len(rest)))))
            except BaseException:
                self.close()  # its state is now part of the way through a chunk
                raise
            self._activities, runner.activities = runner.activities, []
            self._activity = self._activities[-1] if self._activities else self._activity
            return self._packets.write(np.concatenate([NOTHING, *output]))

    def _emit(self, block: Block) -> Samples:
        self._passthrough = block.passthrough
        wet = self._high_band.subtract(block.samples) if self._high_band else block.samples
        return self._mix(self._from_model(wet))

    def _mix(self, wet: Samples) -> Samples:
        """Mix the model's output (wet), now at the caller's rate, with its input (dry)."""
        dry = self._dry.take(len(wet))
        if self._high_band:
            wet = self._high_band.add(wet, dry)
        is_bypassed = self._bypass or self._passthrough
        floor = 1.0 if is_bypassed else 10 ** (-self._max_attenuation_db / 20)
        gains = (1.0, floor - 1) if self._residual else (floor, 1 - floor)
        return self._blend(dry, wet, *gains)
