"""An audio processor for LiveKit Agents: `AudioInputOptions(noise_cancellation=...)`."""

import math
from collections.abc import Callable

import numpy as np
from livekit import rtc

from streamtse.runtime.attributes import CheckedAttributes
from streamtse.runtime.audio.packets import Packets
from streamtse.runtime.audio.resampling import Resampler
from streamtse.runtime.enrolment import ENROLL_SECONDS
from streamtse.runtime.extractor import Extractor
from streamtse.runtime.stream import Stream, check_attenuation
from streamtse.runtime.voice import Voice, check_voice
from streamtse.serve.delay_line import SAMPLE_BYTES, DelayLine


class TargetSpeakerProcessor(CheckedAttributes, rtc.FrameProcessor[rtc.AudioFrame]):
    """Keeps one voice in a participant's audio. Each frame keeps its format, with a fixed delay.

    The options are those of `Extractor.open`. With no `voice`, it enrols from the first speech.
    """

    _how_to_change = "Only enabled and voice can change. Its `stream` has the other controls."
    _line: DelayLine

    def __init__(
        self,
        extractor: Extractor,
        voice: Voice | None = None,
        max_attenuation_db: float = math.inf,
        *,
        enroll_seconds: float = ENROLL_SECONDS,
        on_enroll: Callable[[Voice], object] | None = None,
    ) -> None:
        self._extractor, self._voice, self._enabled = extractor, voice, True
        self._max_attenuation_db, self._bypass = check_attenuation(max_attenuation_db), False
        self._enroll_seconds, self._on_enroll = enroll_seconds, on_enroll
        self._stream: Stream[bytes] | None = None
        self._channels = 1
        # LiveKit only logs an error in a frame, and lets the audio through. So fail here instead.
        self._open(None, 1).close()

    @property
    def enabled(self) -> bool:
        """Whether LiveKit sends frames here. To keep the delay, set `stream.bypass` instead."""
        return self._enabled

    @enabled.setter
    def enabled(self, value: bool) -> None:
        self._enabled = value
        if not value:
            self._close()  # what it holds would be stale by the next frame

    @property
    def stream(self) -> Stream[bytes] | None:
        """The stream, with its controls and measures. It is None until a frame has come."""
        return self._stream

    @property
    def voice(self) -> Voice | None:
        """The voice that is kept, or None while it listens for one. It may be set at any time."""
        return self._stream.voice if self._stream else self._voice

    @voice.setter
    def voice(self, voice: Voice | None) -> None:
        self._voice = None if voice is None else self._extractor.enroll(check_voice(voice))
        if self._stream:
            self._stream.voice = self._voice

    def _process(self, frame: rtc.AudioFrame) -> rtc.AudioFrame:
        rate, channels, length = frame.sample_rate, frame.num_channels, frame.samples_per_channel
        try:
            stream = self._stream_for(rate, channels)
            mono = self._line.exchange(stream.push(bytes(frame.data)), SAMPLE_BYTES * length)
        except Exception:
            self._close()  # so that the next frame starts afresh
            raise
        data = bytearray(np.frombuffer(mono, np.int16).repeat(channels).tobytes())
        return rtc.AudioFrame(data, rate, channels, length, userdata=frame.userdata)

    def _close(self) -> None:
        if stream := self._stream:
            self._voice, self._stream = stream.voice, None
            self._max_attenuation_db, self._bypass = stream.max_attenuation_db, stream.bypass
            stream.close()

    def _stream_for(self, rate: int, channels: int) -> Stream[bytes]:
        """The format changes once if audio was buffered before the agent had connected."""
        old, earlier = self._stream, b""
        if old and (old.sample_rate, self._channels) == (rate, channels):
            return old
        if old:
            pcm = Packets()
            held = pcm.read(bytes(self._line.waiting) + old.flush())
            earlier = pcm.write(Resampler(old.sample_rate, rate)(held, last=True))
            self._close()
        self._stream, self._channels = self._open(rate, channels), channels
        self._line = DelayLine(self._stream, earlier)
        return self._stream

    def _open(self, rate: int | None, channels: int) -> Stream[bytes]:
        stream: Stream[bytes] = self._extractor.open(
            self._voice,
            rate,
            channels=channels,
            max_attenuation_db=self._max_attenuation_db,
            enroll_seconds=self._enroll_seconds,
            on_enroll=self._on_enroll,
        )
        stream.bypass = self._bypass
        return stream
