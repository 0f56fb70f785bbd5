"""Gathers samples into chunks for a live model, and sees that only sound comes back."""

import logging
from typing import Protocol

import numpy as np

from streamtse.errors import StreamClosedError
from streamtse.runtime.audio.dc_offset import OffsetRemover
from streamtse.runtime.audio.samples import NOTHING, Samples, finite
from streamtse.runtime.manifest import Manifest

# A chunk below -70 dBFS holds no speech, whatever share of it is kept.
SILENT_POWER = 1e-7
logger = logging.getLogger("streamtse")


class Loop(Protocol):
    """Runs a live model on one stream's chunks."""

    def process(self, chunk: Samples, first: bool) -> Samples | None:
        """A chunk's output, or None if it was lost. `first` starts afresh from the voice."""


class Chunker:
    """Cuts one stream's samples into chunks, and runs a loop on each."""

    def __init__(self, loop: Loop, manifest: Manifest) -> None:
        self.activities: list[float] = []  # of the chunks since this was last emptied
        self._loop: Loop | None = loop
        self._delay = manifest.delay_samples
        # The chunk, after the input that the output still lags by.
        self._heard = np.zeros(self._delay + manifest.chunking.samples, np.float32)
        self._chunk = self._heard[self._delay :]
        self._filled, self._owed, self._first = 0, 0, True
        self._remove_offset = OffsetRemover()

    def completes_chunk(self, samples: int) -> bool:
        """Return whether feeding this many more samples would fill a chunk."""
        return self._filled + samples >= len(self._chunk)

    def feed(self, samples: Samples) -> Samples:
        """Take 16 kHz samples, and return the output of each chunk that they fill."""
        self._owed += len(samples)
        pieces = [NOTHING]
        while len(samples):
            taken = samples[: len(self._chunk) - self._filled]
            self._chunk[self._filled : self._filled + len(taken)] = taken
            self._filled += len(taken)
            samples = samples[len(taken) :]
            if self._filled == len(self._chunk):
                pieces.append(self._next())
        return np.concatenate(pieces) if pieces[1:] else NOTHING

    def finish(self) -> Samples:
        """Pad the input with silence until all of the output has come out."""
        pieces = [NOTHING]
        while self._owed > 0:
            self._chunk[self._filled :] = 0
            pieces.append(self._next())
        return np.concatenate(pieces)

    def close(self) -> None:
        """Let go of the slot, even if an exception's traceback still holds this object."""
        self._loop = None

    def _process(self, first: bool) -> Samples | None:
        if self._loop is None:
            raise StreamClosedError("The stream was closed in the middle of a push.")
        return self._loop.process(self._chunk, first)

    def _next(self) -> Samples:
        self._chunk[: self._filled] = self._remove_offset(self._chunk[: self._filled])
        output = self._process(self._first)
        if output is None or not np.isfinite(output).all():
            logger.warning("A chunk came back lost or not finite. Its stream starts afresh there.")
            output = finite(self._process(True))
        heard = np.square(self._heard[: len(self._chunk)]).mean()
        self.activities.append(min(float(np.square(output).mean() / (heard + SILENT_POWER)), 1.0))
        self._heard[: self._delay] = self._heard[len(self._chunk) :]
        output = output[self._delay * self._first :][: self._owed]
        self._filled, self._owed, self._first = 0, self._owed - len(output), False
        return output
