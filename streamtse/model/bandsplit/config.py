"""The sizes of a band-split network."""

from dataclasses import dataclass
from typing import Any, Literal

from streamtse.chunking import SAMPLE_RATE, Chunking, frames_covering
from streamtse.errors import SettingError


@dataclass(frozen=True)
class BandSplitConfig:
    """The defaults are the starter's sizes. A path whose hidden size is 0 is left out."""

    family: Literal["bandsplit"] = "bandsplit"
    blocks: int = 3
    band_width: int = 32  # channels of each band
    band_hidden: int = 32  # of the LSTM that follows each band through time
    full_width: int = 256  # channels of the full-band path, and of its LSTM
    lookahead_hidden: int = 96  # of the LSTM that reads each chunk backwards
    voice_width: int = 160
    voice_layers: int = 4
    dimension: int = 128  # of the speaker embedding
    mel_centre_db: float = -40.0
    mel_unit_db: float = 20.0
    reference_seconds: float = 5.0
    # Checkpoints of every family state these. Nothing is sampled, and LSTMs keep no window.
    top_k: int = 1
    context_seconds: float = 4.0

    def __post_init__(self) -> None:
        needed = (self.blocks, self.band_width, self.full_width, self.voice_width, self.dimension)
        if min(needed) < 1 or min(self.band_hidden, self.lookahead_hidden, self.voice_layers) < 0:
            raise SettingError("blocks and widths must be positive, and hidden sizes 0 or more")

    @property
    def generative(self) -> bool:
        return False

    @property
    def reference_frames(self) -> int:
        return frames_covering(round(self.reference_seconds * SAMPLE_RATE))

    def chunking(self, chunk_ms: int | None, context_seconds: float | None = None) -> Chunking:
        """Check an export's chunk and context, and fill in the default context."""
        if chunk_ms is None:
            raise SettingError("The starter always streams, files too. Leave out --offline.")
        return Chunking(
            chunk_ms, self.context_seconds if context_seconds is None else context_seconds
        )

    def require_cacheable(self) -> None:
        """Every band-split network can be run as steps of fixed cost."""

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "BandSplitConfig":
        return cls(**values)


BANDSPLIT_PRESETS = {
    "starter": BandSplitConfig(),
    "bandsplit-tiny": BandSplitConfig(
        blocks=2,
        band_width=8,
        band_hidden=8,
        full_width=16,
        lookahead_hidden=8,
        voice_width=16,
        voice_layers=2,
        dimension=16,
        reference_seconds=1.5,
    ),
}
