"""Training recipes: small TOML files. docs/training.md explains each key."""

import math
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError
from pydantic import model_validator as validator

from streamtse.chunking import MAX_CONTEXT_SECONDS, SAMPLE_RATE, Chunking, frames_covering
from streamtse.errors import SettingError

BUILT_IN = Path(__file__).parent / "recipes"
Share = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0)]
Seconds = Annotated[float, Field(gt=0, le=MAX_CONTEXT_SECONDS)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Shares(_Table):
    """How often each kind of example is drawn."""

    alone: Share = 0.0
    absent: Share = 0.0
    taking_turns: Share = 0.0
    noisy: Share = 0.0
    narrowband: Share = 0.0
    short_reference: Share = 0.0
    faint: Share = 0.0
    third_voice: Share = 0.0
    reverberant: Share = 0.0
    coded: Share = 0.0
    same_channel: Share = 0.0


class Preference(_Table):
    """The settings of direct preference optimisation (DPO)."""

    scorer: str = "dnsmos"
    beta: PositiveFloat = 0.1
    candidates: int = Field(default=32, ge=2)
    top_k: int = Field(default=16, ge=2)


class Pretrained(_Table):
    """GenTSE's frozen parts: two names on Hugging Face or folders, and a safetensors file."""

    wavlm: str | None = None
    dac: str | None = None
    codec: str | None = None


class Recipe(_Table):
    """All the settings of a training run."""

    preset: str | None = None
    model: dict[str, Any] = {}
    start_from: str | None = None
    pretrained: Pretrained = Pretrained()
    phase: Literal["kmeans", "teacher", "flc", "dpo"] = "teacher"
    frozen: list[str] = []
    minutes: PositiveFloat | None = None
    steps: PositiveInt | None = None
    batch_size: PositiveInt
    crops_seconds: list[Seconds] = Field(min_length=1)
    chunks_ms: list[int] = Field([560], min_length=1)
    references_seconds: list[Annotated[Seconds, Field(ge=1)]] = Field(min_length=1)
    snr_db: tuple[float, float] = (-5.5, 5.5)
    augment: bool = True
    shares: Shares = Shares()
    rooms: str | None = None
    noise: str | None = None
    speaker_weights: dict[str, PositiveFloat] = {}
    matrix_rate: PositiveFloat | None = None
    other_rate: PositiveFloat
    rate_factors: dict[str, PositiveFloat] = {}
    weight_decay: Weight = 0.0
    loss_weights: dict[str, Weight] = {}
    preference: Preference = Preference()
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    held_out_speakers: int = Field(ge=2)
    held_out_batches: PositiveInt = 8
    seed: int = Field(0, ge=0, lt=2**31)

    @validator(mode="after")
    def _check(self) -> Self:
        faults = {
            "speakers are mixed in pairs, so batch_size must be even": self.batch_size % 2,
            "give either minutes or steps": (self.minutes is None) == (self.steps is None),
            "give a preset or start_from": not (self.preset or self.start_from),
            "flc and dpo need start_from": self.phase in ("flc", "dpo") and not self.start_from,
            "[pretrained] is for phase kmeans, with no start_from": self.pretrained != Pretrained()
            and (self.phase != "kmeans" or self.start_from),
            "snr_db must be [lowest, highest]": self.snr_db[0] > self.snr_db[1],
            "shares need augment = true": not self.augment and self.shares != Shares(),
            "rooms need a share that is reverberant": self.rooms and not self.shares.reverberant,
            "noise needs a share that is noisy": self.noise and not self.shares.noisy,
        }
        if fault := next((text for text, found in faults.items() if found), None):
            raise ValueError(fault)
        for chunk_ms in self.chunks_ms:
            Chunking(chunk_ms, MAX_CONTEXT_SECONDS)
        return self

    def shape(self, step: int) -> tuple[int, int, int, int]:
        """A step's chunk in ms, batch size, samples and reference frames. Each list is a cycle."""
        chunk_ms = self.chunks_ms[step % len(self.chunks_ms)]
        crop = self.crops_seconds[step % len(self.crops_seconds)]
        reference = self.references_seconds[step % len(self.references_seconds)]
        chunk = chunk_ms * SAMPLE_RATE // 1000
        samples = max(round(crop * SAMPLE_RATE) // chunk, 1) * chunk
        # Longer crops come in smaller batches, so that steps cost about the same.
        pairs = round(self.batch_size / 2 * min(self.crops_seconds[0] * SAMPLE_RATE / samples, 1))
        return chunk_ms, 2 * max(pairs, 1), samples, frames_covering(round(reference * SAMPLE_RATE))

    def progress(self, step: int, seconds: float) -> float:
        """The share of the run that is done, by steps or by time."""
        return step / self.steps if self.steps else seconds / (60 * (self.minutes or math.inf))

    @property
    def has_trained_codec(self) -> bool:
        """Whether the run starts with a codec that has learnt something."""
        trained = self.start_from and not self.start_from.endswith("-random")
        return bool(trained or self.pretrained.codec)

    @property
    def longest_crop_seconds(self) -> float:
        """The most audio that one example's mixture can need."""
        return max(*self.crops_seconds, max(self.chunks_ms) / 1000)


def load_recipe(name: str, **overrides: Any) -> Recipe:
    """Read a built-in recipe or a TOML file. Overrides that are not None replace its values."""
    built_in = {path.stem: path for path in sorted(BUILT_IN.iterdir())}
    given = {key: value for key, value in overrides.items() if value is not None}
    if given.keys() & {"minutes", "steps"}:
        given = {"minutes": None, "steps": None} | given
    try:
        values = tomllib.loads(built_in.get(name, Path(name)).read_text("utf-8-sig"))
        return Recipe.model_validate(values | given)
    except ValidationError as error:
        faults = "; ".join(
            f"{'.'.join(map(str, x['loc']))}: {x['msg']}".removeprefix(": Value error, ")
            for x in error.errors()
        )
        raise SettingError(f"Correct the recipe {name}: {faults.rstrip('.')}.") from error
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise SettingError(
            f"Cannot use the recipe {name} ({error}). Name {', '.join(built_in)}, or edit a copy "
            f"of one from {BUILT_IN}."
        ) from error
