"""The sizes of a band-split network."""

import warnings
from dataclasses import dataclass
from typing import Literal

from streamtse.chunking import Chunking
from streamtse.errors import SettingError
from streamtse.model.base import Config


@dataclass(frozen=True)
class BandSplitConfig(Config):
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
    def objectives(self) -> dict[str, str]:
        return {"speaker": "speaker", "teacher": "extraction"}

    def chunking(self, chunk_ms: int | None, context_seconds: float | None = None) -> Chunking:
        if chunk_ms is None:
            raise SettingError("The starter always streams, files too. Leave out --offline.")
        context = self.context_seconds if context_seconds is None else context_seconds
        chunking = Chunking(chunk_ms, context)
        if context != self.context_seconds:
            warnings.warn(
                "The starter's memory has no fixed length, so --context sets only how long its "
                "parity check runs.",
                stacklevel=2,
            )
        return chunking


BANDSPLIT_PRESETS = {
    "bandsplit": BandSplitConfig(),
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
