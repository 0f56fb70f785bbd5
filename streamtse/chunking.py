"""The time grid shared by the model, the exporter and the runtime."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from streamtse.errors import SettingError

SAMPLE_RATE = 16_000
MEL_HOP = 256
CODEC_HOP = 640
GENTSE_HOP = 320
# The shortest span that holds whole numbers of both kinds of frame: 5 mel and 2 codec.
GRID_MS = 80
MAX_CHUNK_MS = 4_000
MAX_CONTEXT_SECONDS = 60
GRID_SAMPLES = GRID_MS * SAMPLE_RATE // 1000
# Offline: LauraTSE's longest training mixture, its longest output, and what two segments share.
SEGMENT_SECONDS, OFFLINE_CONTEXT_SECONDS, OVERLAP_SECONDS = 15, 30, 2


@dataclass(frozen=True)
class Chunking:
    """How a stream is cut up, and how much of it the model remembers."""

    chunk_ms: int
    context_seconds: float

    def __post_init__(self) -> None:
        if self.chunk_ms % GRID_MS or not GRID_MS <= self.chunk_ms <= MAX_CHUNK_MS:
            nearest = min(max(round(self.chunk_ms / GRID_MS), 1) * GRID_MS, MAX_CHUNK_MS)
            raise SettingError(
                f"A chunk must be a multiple of {GRID_MS} ms, from {GRID_MS} to {MAX_CHUNK_MS}, "
                f"but is {self.chunk_ms}. Try {nearest}."
            )
        if not self.chunk_ms / 1000 <= self.context_seconds <= MAX_CONTEXT_SECONDS:
            raise SettingError(
                f"The context is {self.context_seconds:g} s. Choose one from the chunk's length "
                f"({self.chunk_ms / 1000:g} s) to {MAX_CONTEXT_SECONDS} s."
            )

    def __str__(self) -> str:
        return f"in {self.chunk_ms} ms chunks"

    @property
    def samples(self) -> int:
        """The 16 kHz samples in one chunk."""
        return self.chunk_ms * SAMPLE_RATE // 1000

    @property
    def mel_frames(self) -> int:
        """The mel frames in one chunk."""
        return self.samples // MEL_HOP

    @property
    def blocks(self) -> int:
        """Chunks in the ring, the current one included."""
        return round(self.context_seconds * 1000) // self.chunk_ms

    @property
    def context_samples(self) -> int:
        """The samples in the whole chunks that fit in the context."""
        return self.blocks * self.samples


@dataclass(frozen=True)
class Offline:
    """How a recording is cut up for a model that reads each segment whole."""

    context_seconds: float  # the longest mixture, and reference, that one pass can read

    def __post_init__(self) -> None:
        if not 1 <= self.context_seconds <= MAX_CONTEXT_SECONDS:
            raise SettingError(
                f"The context is {self.context_seconds:g} s. Choose 1 to {MAX_CONTEXT_SECONDS} s."
            )

    def __str__(self) -> str:
        return "offline"

    @property
    def context_samples(self) -> int:
        """The samples in the context, in whole frames."""
        return _on_grid(self.context_seconds * SAMPLE_RATE)

    @property
    def segment_samples(self) -> int:
        """The samples in a full segment."""
        return min(self.context_samples, _on_grid(SEGMENT_SECONDS * SAMPLE_RATE))

    @property
    def overlap_samples(self) -> int:
        """The samples that one segment shares with the next."""
        return _on_grid(min(OVERLAP_SECONDS * SAMPLE_RATE, self.segment_samples / 4))


class DynamicAxis(NamedTuple):
    """An axis whose length is `scale` times a named size, plus `extra`."""

    axis: int
    size: str
    scale: int = 1
    extra: int = 0


def _on_grid(samples: float) -> int:
    return round(samples) // GRID_SAMPLES * GRID_SAMPLES


def frames_covering(samples: int) -> int:
    """The number of mel frames that it takes to see `samples` samples."""
    return math.ceil(samples / MEL_HOP)
