"""Training recipes: small TOML files."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from streamtse.chunking import SAMPLE_RATE, Chunking, frames_covering
from streamtse.errors import SettingError
from streamtse.model.config import PRESETS, ModelConfig
from streamtse.train.mixing import Shares

BUILT_IN = Path(__file__).parent / "recipes"


@dataclass(frozen=True)
class Recipe:
    preset: str
    minutes: float
    batch_size: int
    crops_seconds: list[float]
    chunks_ms: list[int]
    references_seconds: list[float]
    matrix_rate: float
    other_rate: float
    weight_decay: float
    held_out_speakers: int
    speaker_weights: dict[str, float] = field(default_factory=dict)
    shares: dict[str, float] = field(default_factory=dict)
    seed: int = 0
    start_from: str | None = None

    def __post_init__(self) -> None:
        if self.preset not in PRESETS or self.config.codec != "envelope":
            raise SettingError(
                f'Preset {self.preset!r} cannot be trained yet. Set preset = "starter".'
            )
        if self.batch_size < 2 or self.batch_size % 2:
            raise SettingError("Speakers are mixed in pairs: make the batch size an even number.")
        if not (self.minutes > 0 and self.matrix_rate > 0 and self.other_rate > 0):
            raise SettingError("Make minutes, matrix_rate and other_rate greater than 0.")
        if not all(0 <= share <= 1 for share in vars(Shares(**self.shares)).values()):
            raise SettingError("Give each of the shares as a number from 0 to 1.")
        if self.held_out_speakers < 2:
            raise SettingError("Validation mixes two voices: set held_out_speakers to 2 or more.")
        if not self.chunkings or not min(self.crops_seconds, default=0) > 0:
            raise SettingError("List at least one positive size in chunks_ms and in crops_seconds.")
        longest = self.config.reference_seconds
        if (
            not 1
            <= min(self.references_seconds, default=0)
            <= max(self.references_seconds)
            <= longest
        ):
            raise SettingError(f"List lengths from 1 to {longest:g} in references_seconds.")

    def shape(self, step: int) -> tuple[Chunking, int, int, int]:
        """A step's chunking, batch size, samples and reference frames. Each list is a cycle."""
        chunking = self.chunkings[step % len(self.chunks_ms)]
        crop = self.crops_seconds[step % len(self.crops_seconds)]
        reference = self.references_seconds[step % len(self.references_seconds)]
        samples = max(round(crop * SAMPLE_RATE) // chunking.samples, 1) * chunking.samples
        # Longer crops come in smaller batches, so that steps cost about the same.
        pairs = round(self.batch_size / 2 * min(self.crops_seconds[0] * SAMPLE_RATE / samples, 1))
        return chunking, 2 * max(pairs, 1), samples, frames_covering(round(reference * SAMPLE_RATE))

    @property
    def longest_crop_seconds(self) -> float:
        return max(*self.crops_seconds, max(self.chunks_ms) / 1000)

    @property
    def config(self) -> ModelConfig:
        return PRESETS[self.preset]

    @property
    def chunkings(self) -> list[Chunking]:
        return [Chunking(chunk_ms, self.config.context_seconds) for chunk_ms in self.chunks_ms]


def load_recipe(name: str, **overrides: float | None) -> Recipe:
    """Read a built-in recipe or a TOML file. Overrides that are not None replace its values."""
    path = {path.stem: path for path in BUILT_IN.iterdir()}.get(name, Path(name))
    given: dict[str, Any] = {key: value for key, value in overrides.items() if value is not None}
    try:
        return Recipe(**(tomllib.loads(path.read_text("utf-8-sig")) | given))
    except (OSError, UnicodeError, tomllib.TOMLDecodeError, TypeError) as error:
        raise SettingError(
            f"Cannot use the recipe {name} ({error}). Name `starter`, or edit a copy of "
            f"{BUILT_IN / 'starter.toml'}."
        ) from error
