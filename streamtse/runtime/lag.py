"""Counts a live stream's late chunks, and decides when to skip the model in order to catch up."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from time import perf_counter
from typing import SupportsFloat

from streamtse.errors import SettingError


class Lag:
    """Follows how far behind a caller is whose audio arrives in real time.

    Only the time that chunks take counts, so pushing a recording quickly makes none of them late.
    """

    def __init__(self, max_seconds: SupportsFloat = math.inf) -> None:
        if not (isinstance(max_seconds, Real) and float(max_seconds) >= 0):
            raise SettingError(f"max_lag_seconds is {max_seconds!r}. Give 0 or more, or math.inf.")
        self._max_seconds = float(max_seconds)
        self.seconds, self.late_chunks, self.skipped_chunks = 0.0, 0, 0
        self.is_skipping = False

    @contextmanager
    def timing(self, chunk_seconds: float) -> Iterator[None]:
        """Time one chunk. It is late if it is done only after the next one would have arrived."""
        began = perf_counter()
        yield
        self.seconds = max(self.seconds + perf_counter() - began - chunk_seconds, 0.0)
        self.late_chunks += self.seconds > 0
        self.skipped_chunks += self.is_skipping
        self.is_skipping = self.seconds > (0 if self.is_skipping else self._max_seconds)
