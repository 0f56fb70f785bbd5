"""Gathers samples into chunks for a live model, and joins its outputs when the voice changes."""

import logging
from collections.abc import Callable
from typing import Protocol

import numpy as np

from streamtse.chunking import MEL_HOP, SAMPLE_RATE
from streamtse.errors import StreamClosedError
from streamtse.runtime.audio.dc_offset import OffsetRemover
from streamtse.runtime.audio.samples import Block, Samples, finite
from streamtse.runtime.backends.base import Array
from streamtse.runtime.enrolment import Enrolment
from streamtse.runtime.lag import Lag
from streamtse.runtime.manifest import Manifest
from streamtse.runtime.voice import Voice

# A chunk below -70 dBFS holds no speech, whatever share of it is kept.
SILENT_POWER = 1e-7
CROSS_FADE_SAMPLES = 320  # from one voice to the next
logger = logging.getLogger("streamtse")


class Loop(Protocol):
    """Runs the model in one stream's slot."""

    def set_voice(self, start: dict[str, Array]) -> None:
        """Take the state that enrolment gave. The next chunk must be a first one."""

    def process(self, chunk: Samples, first: bool) -> Samples | None:
        """A chunk's output, or None if it was lost. `first` starts afresh from the voice."""


class Chunker:
    """Gathers a live stream's 16 kHz samples into chunks, and gives each to its `Loop`.

    `start_of` returns the state that enrolment gives for a voice.
    """

    def __init__(
        self,
        loop: Loop,
        manifest: Manifest,
        start_of: Callable[[Voice], dict[str, Array]],
        enrolment: Enrolment,
        lag: Lag,
    ) -> None:
        self.activities: list[float] = []  # of the chunks since this was last emptied
        self._loop: Loop | None = loop
        self._start_of, self._enrolment, self._lag = start_of, enrolment, lag
        self._delay = manifest.delay_samples
        # The chunk, after the input that the output still lags by.
        self._input = np.zeros(self._delay + manifest.chunking.samples, np.float32)
        self._chunk = self._input[self._delay :]
        self._filled, self._owed, self._first = 0, 0, True
        self._remove_offset = OffsetRemover()
        self._running: Voice | None = None  # the voice whose state the loop holds

    def completes_chunk(self, samples: int) -> bool:
        """Return whether feeding so many samples would run the model."""
        return self._filled + samples >= len(self._chunk)

    def feed(self, samples: Samples) -> list[Block]:
        """Take in samples, and return the output of the chunks that they complete."""
        self._owed += len(samples)
        blocks = []
        while len(samples):
            taken = samples[: len(self._chunk) - self._filled]
            self._chunk[self._filled : self._filled + len(taken)] = taken
            self._filled += len(taken)
            samples = samples[len(taken) :]
            if self._filled == len(self._chunk):
                blocks += self._next()
        return blocks

    def finish(self) -> list[Block]:
        """Return the output that is still owed."""
        blocks = []
        while self._owed > 0:
            self._chunk[self._filled :] = 0
            blocks += self._next()
        return blocks

    def close(self) -> None:
        """Let go of the slot, even if an exception's traceback still holds this object."""
        self._loop = None

    def _next(self) -> list[Block]:
        self._chunk[: self._filled] = self._remove_offset(self._chunk[: self._filled])
        dry, previous_voice = self._input[: len(self._chunk)].copy(), self._running
        with self._lag.timing(len(self._chunk) / SAMPLE_RATE):
            self._enrolment.add_chunk(self._chunk[: self._filled])
            voice = None if self._lag.is_skipping else self._enrolment.voice
            output = self._extract(voice) if voice or previous_voice else dry
        self._running = None if self._lag.is_skipping else voice
        power = np.square(output).mean() / (np.square(dry).mean() + SILENT_POWER)
        self.activities.append(min(float(power), 1.0))
        self._input[: self._delay] = self._input[len(self._chunk) :]
        output = output[self._delay * self._first :][: self._owed]
        # The stream fades to and from its input where the model's output is valid: not while a
        # fresh start rises from silence, and before the model stops.
        start = 0 if previous_voice or self._first else max(self._delay, MEL_HOP)
        stop = len(output) if self._running else max(len(output) - MEL_HOP, 0) if voice else 0
        self._filled, self._owed, self._first = 0, self._owed - len(output), False
        head, body, tail = np.split(output, [min(start, stop), stop])
        blocks = Block(head, passthrough=True), Block(body), Block(tail, passthrough=True)
        return [block for block in blocks if len(block.samples)]

    def _extract(self, voice: Voice | None) -> Samples:
        """Run the chunk. If the voice has changed, run it for both, and fade from old to new."""
        old = self._run(first=False) if self._running else None
        if old is not None and voice in (None, self._running):
            return old
        assert voice is not None
        self._open_loop().set_voice(self._start_of(voice))
        new = self._run(first=True)
        if old is None:
            return new
        # A fresh start has no output for the time before its chunk.
        start = min(self._delay, len(new) - CROSS_FADE_SAMPLES)
        share = ((np.arange(len(new), dtype=np.float32) - start) / CROSS_FADE_SAMPLES).clip(0, 1)
        return (1 - share) * old + share * new

    def _run(self, first: bool) -> Samples:
        output = self._open_loop().process(self._chunk, first)
        if output is None or not np.isfinite(output).all():
            logger.warning("A chunk came back lost or not finite. Its stream starts afresh there.")
            output = finite(self._open_loop().process(self._chunk, True))
        return output

    def _open_loop(self) -> Loop:
        if self._loop is None:
            raise StreamClosedError("The stream was closed in the middle of a push.")
        return self._loop
