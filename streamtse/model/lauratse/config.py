"""LauraTSE's config, which has StarTSE's sizes and its own rules for chunks."""

from dataclasses import dataclass
from typing import Literal

from streamtse.chunking import OFFLINE_CONTEXT_SECONDS, Chunking, Offline
from streamtse.errors import SettingError
from streamtse.model.codecs.registry import CODECS
from streamtse.model.startse.config import PRESETS, ModelConfig

# LauraTSE's quality falls fast below this (Table I of StarTSE's paper).
MIN_CHUNK_MS = 560
# Live, LauraTSE reads its whole window again for each chunk, so the default is short.
WINDOW_SECONDS = 1.68


@dataclass(frozen=True)
class LauraConfig(ModelConfig):
    """The sizes of a LauraTSE."""

    family: Literal["lauratse"] = "lauratse"  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.arlm_input != "interleaved":
            raise SettingError("only StarTSE has a choice of arlm_input")
        if CODECS[self.codec].pretrained:
            raise SettingError(f"only StarTSE can have the codec {self.codec}")

    def chunking(
        self, chunk_ms: int | None, context_seconds: float | None = None
    ) -> Chunking | Offline:
        if chunk_ms is None:
            return Offline(OFFLINE_CONTEXT_SECONDS if context_seconds is None else context_seconds)
        if chunk_ms < MIN_CHUNK_MS:
            raise SettingError(
                f"LauraTSE's quality falls fast with chunks under {MIN_CHUNK_MS} ms "
                f"(Table I of StarTSE's paper). Use --chunk {MIN_CHUNK_MS} or more."
            )
        default = max(WINDOW_SECONDS, 2 * chunk_ms / 1000)
        return Chunking(chunk_ms, default if context_seconds is None else context_seconds)


_PAPER = PRESETS["paper"]
LAURATSE_PRESETS = {"lauratse": LauraConfig(_PAPER.encoder, _PAPER.selm, _PAPER.arlm)}
