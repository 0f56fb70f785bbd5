"""Turns a stream's chunks into steady frames, which voice detection downstream expects."""

import math
from typing import Any

from streamtse.runtime.stream import Stream

SAMPLE_BYTES = 2


class DelayLine:
    """Holds 16-bit mono output. It starts with the stream's delay, and so never runs dry.

    That start is silence, unless there is `earlier` audio still to be played.
    """

    def __init__(self, stream: Stream[Any], earlier: bytes = b"") -> None:
        delay = SAMPLE_BYTES * math.ceil(stream.delay_seconds * stream.sample_rate)
        self.waiting = bytearray(earlier.ljust(delay, b"\0"))

    def exchange(self, output: bytes, size: int) -> bytes:
        """Add what a push returned, and take the oldest `size` bytes."""
        self.waiting += output
        frame = bytes(self.waiting[:size])
        del self.waiting[:size]
        return frame
