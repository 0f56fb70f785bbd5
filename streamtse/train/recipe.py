"""Training recipes: small TOML files."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from streamtse.chunking import Chunking
from streamtse.errors import SettingError
from streamtse.model.config import PRESETS, ModelConfig

BUILT_IN = Path(__file__).parent / "recipes"


@dataclass(frozen=True)
class Recipe:
    preset: str
    minutes: float
    batch_size: int
    crop_seconds: float
    chunks_ms: list[int]
    references_seconds: list[float]
    matrix_rate: float
    other_rate: float
    weight_decay: float
    held_out_speakers: int
    speaker_weights: dict[str, float] = field(default_factory=dict)
    seed: int = 0

    def __post_init__(self) -> None:
        if self.preset not in PRESETS or self.config.codec != "envelope":
            raise SettingError(
                f'Preset {self.preset!r} cannot be trained yet. Set preset = "starter".'
            )
        if self.batch_size < 2 or self.batch_size % 2:
            raise SettingError("Speakers are mixed in pairs: make the batch size an even number.")
        if not (self.minutes > 0 and self.matrix_rate > 0 and self.other_rate > 0):
            raise SettingError("Make minutes, matrix_rate and other_rate greater than 0.")
        if self.held_out_speakers < 2:
            raise SettingError("Validation mixes two voices: set held_out_speakers to 2 or more.")
        if not self.chunkings or max(self.chunks_ms) > self.crop_seconds * 1000:
            raise SettingError("List at least one size in chunks_ms, none above crop_seconds.")
        longest = self.config.reference_seconds
        if (
            not 1
            <= min(self.references_seconds, default=0)
            <= max(self.references_seconds)
            <= longest
        ):
            raise SettingError(f"List lengths from 1 to {longest:g} in references_seconds.")

    @property
    def config(self) -> ModelConfig:
        return PRESETS[self.preset]

    @property
    def chunkings(self) -> list[Chunking]:
        return [Chunking(chunk_ms, self.config.context_seconds) for chunk_ms in self.chunks_ms]


def load_recipe(name: str, **overrides: float | None) -> Recipe:
    """Read a built-in recipe or a TOML file. Overrides that are not None replace its values."""
    path = BUILT_IN / "starter.toml" if name == "starter" else Path(name)
    given: dict[str, Any] = {key: value for key, value in overrides.items() if value is not None}
    try:
        return Recipe(**(tomllib.loads(path.read_text("utf-8-sig")) | given))
    except (OSError, UnicodeError, tomllib.TOMLDecodeError, TypeError) as error:
        raise SettingError(
            f"Cannot use the recipe {name} ({error}). Name `starter`, or edit a copy of "
            f"{BUILT_IN / 'starter.toml'}."
        ) from error
