"""Packets of any size in, the target's voice out."""

from typing import Self

import numpy as np
import soxr
from numpy.typing import ArrayLike

from streamtse.chunking import SAMPLE_RATE
from streamtse.errors import StreamClosedError
from streamtse.runtime.chunk_loop import ChunkLoop
from streamtse.runtime.samples import Samples, as_samples

NOTHING: Samples = np.zeros(0, np.float32)


class _Resampler:
    def __init__(self, from_rate: int, to_rate: int) -> None:
        self._stream = soxr.ResampleStream(from_rate, to_rate, 1) if from_rate != to_rate else None

    def __call__(self, samples: Samples, last: bool) -> Samples:
        return self._stream.resample_chunk(samples, last) if self._stream else samples


class Stream:
    """One live extraction, made by `Extractor.open`. Use it from one thread at a time."""

    def __init__(self, loop: ChunkLoop, chunk_samples: int, sample_rate: int) -> None:
        self._loop: ChunkLoop | None = loop
        self._to_model = _Resampler(sample_rate, SAMPLE_RATE)
        self._from_model = _Resampler(SAMPLE_RATE, sample_rate)
        self._chunk = np.zeros(chunk_samples, np.float32)
        self._filled = 0
        # Samples taken in and not yet given back, at the caller's rate and at the model's.
        self._owed = self._owed_by_model = 0

    def push(self, packet: ArrayLike) -> Samples:
        """Take mono float samples. Return the output that is ready, which may be empty."""
        loop, samples = self._open_loop(), as_samples(packet)
        output = self._from_model(self._feed(loop, self._to_model(samples, False)), False)
        self._owed += len(samples) - len(output)
        return output

    def flush(self) -> Samples:
        """End the stream and return the rest: as many samples have now come out as went in."""
        loop = self._open_loop()
        pieces = [self._feed(loop, self._to_model(NOTHING, True))]
        while self._owed_by_model > 0:
            self._chunk[self._filled :] = 0
            pieces.append(self._process(loop)[: self._owed_by_model])
            self._owed_by_model -= len(pieces[-1])
        self.close()
        # Resampling there and back rounds the length twice.
        output = self._from_model(np.concatenate(pieces), True)[: self._owed]
        return np.pad(output, (0, self._owed - len(output)))

    def close(self) -> None:
        """Free the stream's buffers. Audio that `flush` has not drained is dropped."""
        self._loop = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_loop(self) -> ChunkLoop:
        if self._loop is None:
            raise StreamClosedError(
                "This stream has been flushed or closed. Open another with `Extractor.open`."
            )
        return self._loop

    def _feed(self, loop: ChunkLoop, samples: Samples) -> Samples:
        self._owed_by_model += len(samples)
        pieces = [NOTHING]
        while len(samples):
            taken = samples[: len(self._chunk) - self._filled]
            self._chunk[self._filled : self._filled + len(taken)] = taken
            self._filled += len(taken)
            samples = samples[len(taken) :]
            if self._filled == len(self._chunk):
                pieces.append(self._process(loop))
                self._owed_by_model -= len(pieces[-1])
        return np.concatenate(pieces)

    def _process(self, loop: ChunkLoop) -> Samples:
        self._filled = 0
        try:
            return loop.process(self._chunk)
        except BaseException:
            self.close()  # its state is now part of the way through a chunk
            raise
