"""The voice that a live stream keeps, which the stream can learn from its own audio."""

import inspect
import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from streamtse.chunking import MEL_HOP, SAMPLE_RATE
from streamtse.errors import SettingError, VoiceError
from streamtse.runtime.audio.samples import Samples
from streamtse.runtime.voice import (
    KEPT_SECONDS,
    MIN_SECONDS,
    SILENT_RMS,
    Voice,
    check_voice,
    near_sound,
    speech_hops,
)

ENROLL_SECONDS = 3
HOPS_PER_SECOND = SAMPLE_RATE / MEL_HOP
REMEMBERED_HOPS = round(30 * HOPS_PER_SECOND)
# Speech is at least 6 dB over the line's noise, which is the level of the quietest tenth of it.
NOISE_PERCENTILE, OVER_NOISE = 10, 2


class Enrolment:
    """Holds a stream's voice. While there is none, it listens for speech to make one from."""

    def __init__(
        self,
        voice: Voice | None = None,
        seconds: float = ENROLL_SECONDS,
        on_enroll: Callable[[Voice], object] | None = None,
    ) -> None:
        in_range = isinstance(seconds, Real) and MIN_SECONDS <= float(seconds) <= KEPT_SECONDS
        if not (in_range or seconds == math.inf):
            raise SettingError(
                f"enroll_seconds is {seconds!r}. Give {MIN_SECONDS} to {KEPT_SECONDS}, or math.inf "
                "to enrol only when told to."
            )
        if not (on_enroll is None or callable(on_enroll)):
            raise SettingError(f"on_enroll is {on_enroll!r}. Give a function that takes a Voice.")
        if inspect.iscoroutinefunction(on_enroll):
            raise SettingError(
                "on_enroll is async, but nothing would await it. Give a plain function, which may "
                "call `asyncio.run_coroutine_threadsafe`."
            )
        self._seconds, self._on_enroll = seconds, on_enroll
        self.set_voice(voice)

    def set_voice(self, voice: Voice | None) -> None:
        """Change the voice, and forget what has been heard."""
        self.voice = None if voice is None else check_voice(voice)
        self._listener = _Listener()

    def add_chunk(self, chunk: Samples) -> None:
        """Take in a chunk at the model's rate, and enrol if it completes enough speech."""
        listener, voice = self._listener, None
        if self.voice is None:
            listener.add(chunk)
            with suppress(VoiceError):  # there is no speech yet
                if listener.speech().sum() >= self._seconds * HOPS_PER_SECOND:
                    voice = listener.voice()
        if voice and listener is self._listener:  # another thread may have set a voice meanwhile
            self._adopt(voice)

    def enroll(self) -> Voice:
        """Enrol now, from the latest speech that has been heard."""
        if self.voice is not None:
            raise VoiceError(
                "This stream has a voice, so it is not listening for one. Set its voice to none, "
                "let the person speak, and then enrol."
            )
        try:
            voice = self._listener.voice()
        except VoiceError as error:
            raise VoiceError(
                f"The stream has heard under {MIN_SECONDS} s of speech. Enrol once the person has "
                "said more."
            ) from error
        return self._adopt(voice)

    def _adopt(self, voice: Voice) -> Voice:
        self.set_voice(voice)
        if self._on_enroll:
            self._on_enroll(voice)
        return voice


class _Listener:
    """Keeps the last half minute of audio, and finds the speech in it by its level."""

    def __init__(self) -> None:
        self._hops: deque[Samples] = deque(maxlen=REMEMBERED_HOPS)
        self._levels: Samples = np.zeros(0, np.float32)

    def add(self, chunk: Samples) -> None:
        hops = chunk[: len(chunk) // MEL_HOP * MEL_HOP].reshape(-1, MEL_HOP).copy()
        self._hops.extend(hops)
        self._levels = np.concatenate([self._levels, hops.std(1)])[-REMEMBERED_HOPS:]

    def speech(self) -> NDArray[np.bool_]:
        """Mark the hops that hold speech, or raise VoiceError if none can."""
        sound = speech_hops(self._levels)
        # Digital silence, as before a call connects, says nothing of the line's noise.
        noise = np.percentile(self._levels[self._levels > SILENT_RMS], NOISE_PERCENTILE)
        return sound & (self._levels > OVER_NOISE * noise)

    def voice(self) -> Voice:
        latest = np.flatnonzero(near_sound(self.speech()))[-int(KEPT_SECONDS * HOPS_PER_SECOND) :]
        return Voice(np.array(self._hops)[latest].ravel())
