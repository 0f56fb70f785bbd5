"""An input filter for Pipecat's transports: `TransportParams(audio_in_filter=...)`."""

import math

from pipecat.audio.filters.base_audio_filter import BaseAudioFilter
from pipecat.frames.frames import FilterControlFrame, FilterEnableFrame, FilterUpdateSettingsFrame

from streamtse.errors import SettingError, StreamClosedError
from streamtse.runtime.async_stream import AsyncStream
from streamtse.runtime.attributes import CheckedAttributes
from streamtse.runtime.extractor import Extractor
from streamtse.runtime.stream import check_attenuation
from streamtse.runtime.voice import Voice
from streamtse.serve.delay_line import DelayLine


class TargetSpeakerFilter(CheckedAttributes, BaseAudioFilter):
    """Keeps one voice in mono audio. Each frame keeps its length, and has a fixed delay.

    With no `voice`, it enrols from the first seconds of speech.
    """

    _how_to_change = (
        "Send a FilterEnableFrame or a FilterUpdateSettingsFrame. For another voice, make another "
        "filter."
    )

    def __init__(
        self, extractor: Extractor, voice: Voice | None = None, max_attenuation_db: float = math.inf
    ) -> None:
        self._extractor, self._voice = extractor, voice
        self._max_attenuation_db, self._enabled = check_attenuation(max_attenuation_db), True
        self._live: AsyncStream | None = None
        self._interrupted = False

    async def start(self, sample_rate: int) -> None:
        """Open a stream at the transport's sample rate."""
        self._live = await self._extractor.open_async(self._voice, sample_rate)
        self._configure()
        self._line = DelayLine(self._live.stream)

    async def stop(self) -> None:
        """Close the stream."""
        if self._live:
            self._live.close()

    async def process_frame(self, frame: FilterControlFrame) -> None:
        """Apply a control frame, which switches the filter on or off or sets its attenuation."""
        if isinstance(frame, FilterEnableFrame):
            self._enabled = frame.enable
        elif isinstance(frame, FilterUpdateSettingsFrame):
            if unknown := frame.settings.keys() - {"max_attenuation_db"}:
                raise SettingError(
                    f"This filter has no setting {min(unknown)!r}. Its only one is "
                    "max_attenuation_db."
                )
            limit = frame.settings.get("max_attenuation_db", self._max_attenuation_db)
            self._max_attenuation_db = check_attenuation(math.inf if limit is None else limit)
        self._configure()

    async def filter(self, audio: bytes) -> bytes:
        """Take a frame of 16-bit PCM, and return as many bytes of extracted audio."""
        if self._live is None:
            raise StreamClosedError("The filter has not been started. Give it to a transport.")
        if self._interrupted:
            self._voice = self._live.stream.voice
            await self.stop()
            await self.start(self._live.stream.sample_rate)
        # A transport that pauses cancels this call, which may close the stream.
        self._interrupted = True
        output = await self._live.push(audio)
        self._interrupted = False
        return self._line.exchange(output, len(audio))

    def _configure(self) -> None:
        if self._live:
            self._live.stream.bypass = not self._enabled
            self._live.stream.max_attenuation_db = self._max_attenuation_db
