"""Packets of any size in, the target's voice out."""

from collections.abc import Callable
from typing import Protocol, Self

import numpy as np
import soxr
from numpy.typing import ArrayLike

from streamtse.chunking import SAMPLE_RATE
from streamtse.errors import StreamClosedError
from streamtse.runtime.samples import NOTHING, Samples, as_samples


class Cutter(Protocol):
    """Cuts audio at the model's rate into what the model reads. As much comes out as goes in."""

    def feed(self, samples: Samples) -> Samples: ...

    def finish(self) -> Samples: ...


class Chunker:
    def __init__(self, process: Callable[[Samples], Samples], chunk_samples: int) -> None:
        self._process, self._chunk = process, np.zeros(chunk_samples, np.float32)
        self._filled = self._owed = 0

    def feed(self, samples: Samples) -> Samples:
        self._owed += len(samples)
        pieces = [NOTHING]
        while len(samples):
            taken = samples[: len(self._chunk) - self._filled]
            self._chunk[self._filled : self._filled + len(taken)] = taken
            self._filled += len(taken)
            samples = samples[len(taken) :]
            if self._filled == len(self._chunk):
                pieces.append(self._next())
        return np.concatenate(pieces)

    def finish(self) -> Samples:
        pieces = [NOTHING]
        while self._owed > 0:
            self._chunk[self._filled :] = 0
            pieces.append(self._next())
        return np.concatenate(pieces)

    def _next(self) -> Samples:
        output = self._process(self._chunk)[: self._owed]
        self._filled, self._owed = 0, self._owed - len(output)
        return output


class _Resampler:
    def __init__(self, from_rate: int, to_rate: int) -> None:
        self._stream = soxr.ResampleStream(from_rate, to_rate, 1) if from_rate != to_rate else None

    def __call__(self, samples: Samples, last: bool) -> Samples:
        return self._stream.resample_chunk(samples, last) if self._stream else samples


class Stream:
    """One live extraction, made by `Extractor.open`. Use it from one thread at a time."""

    def __init__(self, cutter: Cutter, sample_rate: int) -> None:
        self._cutter: Cutter | None = cutter
        self._to_model = _Resampler(sample_rate, SAMPLE_RATE)
        self._from_model = _Resampler(SAMPLE_RATE, sample_rate)
        self._owed = 0  # samples taken in and not yet given back

    def push(self, packet: ArrayLike) -> Samples:
        """Take mono float samples. Return the output that is ready, which may be empty."""
        cutter, samples = self._open_cutter(), as_samples(packet)
        try:
            output = self._from_model(cutter.feed(self._to_model(samples, False)), False)
        except BaseException:
            self.close()  # its state is now part of the way through a chunk
            raise
        self._owed += len(samples) - len(output)
        return output

    def flush(self) -> Samples:
        """End the stream and return the rest: as many samples have now come out as went in."""
        cutter = self._open_cutter()
        self.close()
        rest = np.concatenate([cutter.feed(self._to_model(NOTHING, True)), cutter.finish()])
        # Resampling there and back rounds the length twice.
        output = self._from_model(rest, True)[: self._owed]
        return np.pad(output, (0, self._owed - len(output)))

    def close(self) -> None:
        """Free the stream's buffers. Audio that `flush` has not drained is dropped."""
        self._cutter = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_cutter(self) -> Cutter:
        if self._cutter is None:
            raise StreamClosedError(
                "This stream has been flushed or closed. Open another with `Extractor.open`."
            )
        return self._cutter
