"""The sizes of a StarTSE on Mimi, and its presets."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from streamtse.chunking import Chunking, Offline
from streamtse.errors import SettingError
from streamtse.model.base import Config
from streamtse.model.codecs.mimi.network import SIZES
from streamtse.model.layers.stack import StackConfig
from streamtse.model.startse.config import PRESETS, STACKS, ModelConfig


@dataclass(frozen=True)
class MimiConfig(Config):
    """The sizes of the three stacks, and of the filter that runs before them."""

    filter: ModelConfig
    encoder: StackConfig
    selm: StackConfig
    arlm: StackConfig
    family: Literal["startse-mimi"] = "startse-mimi"
    codec: Literal["mimi", "mimi-tiny"] = "mimi"
    dimension: int = 256  # of encoded frames
    hop_width: int = 64  # of what the encoder reads about each mel hop, beside Mimi's latents
    use_selm: bool = True  # without it there are no tokens, and the ARLM reads C(t) alone
    top_k: int = 1
    reference_seconds: float = 5.0
    context_seconds: float = 2.4

    def __post_init__(self) -> None:
        if self.filter.generative:
            raise SettingError("the filter must be a starter, whose codec is envelope")
        if not 1 <= self.top_k <= SIZES[self.codec].codebook_size:
            raise SettingError("top_k must be from 1 to the size of Mimi's codebooks")
        if self.reference_seconds != self.filter.reference_seconds:
            raise SettingError("reference_seconds must be the filter's")
        if any(getattr(self, name).conv_kernel for name in STACKS):
            raise SettingError("only the filter's stacks can have a conv_kernel")

    @property
    def objectives(self) -> dict[str, str]:
        return {"teacher": "regeneration"}

    @property
    def saved_in_fp16(self) -> bool:
        return True

    def built_on(self, source: Config) -> tuple[Self, str]:
        """A starter of any size becomes the filter."""
        whole = isinstance(source, MimiConfig)
        found = source.filter if isinstance(source, MimiConfig) else source
        if not isinstance(found, ModelConfig) or found.generative:
            raise SettingError("Start this model from a starter, or from another of its own kind.")
        config = replace(self, filter=found, reference_seconds=found.reference_seconds)
        return config, "" if whole else "filter."

    def chunking(
        self, chunk_ms: int | None, context_seconds: float | None = None
    ) -> Chunking | Offline:
        same_context = replace(self.filter, context_seconds=self.context_seconds)
        return same_context.chunking(chunk_ms, context_seconds)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        values = values | {name: StackConfig(**values[name]) for name in STACKS}
        values["filter"] = ModelConfig.from_dict(values["filter"])
        return cls(**values)


MIMI_PRESETS = {
    "startse-mimi": MimiConfig(
        filter=PRESETS["starter"],
        encoder=StackConfig(256, 4, 640, 2),
        selm=StackConfig(128, 2, 256, 2),
        arlm=StackConfig(256, 4, 640, 2),
    ),
}
