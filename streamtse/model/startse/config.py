"""StarTSE's sizes and switches, and its presets."""

from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

from streamtse.chunking import SAMPLE_RATE, Chunking, Offline, frames_covering
from streamtse.errors import SettingError
from streamtse.model.base import Config
from streamtse.model.codecs.registry import CODECS
from streamtse.model.layers.stack import StackConfig

TOKENS_PER_FRAME = 2
STACKS = ("encoder", "selm", "arlm")
ArlmInput = Literal["interleaved", "sequential", "reference"]
History = Literal["none", "one", "full"]


@dataclass(frozen=True)
class ModelConfig(Config):
    """The sizes of a StarTSE."""

    encoder: StackConfig
    selm: StackConfig
    arlm: StackConfig
    family: Literal["startse"] = "startse"
    dimension: int = 128  # of encoded frames, codebook vectors and latents
    codec: str = "seanet"  # a name in codecs/registry.py
    codec_width: int = 32  # SEANet's narrowest stage, or the envelope decoder's hidden layer
    refiner_width: int = 0  # channels of the envelope decoder's U-Net; 0 leaves it out
    codebooks: int = 32
    codebook_size: int = 1024
    history: History = "one"  # earlier chunks of latents that the SEANet decoder reads again
    # Table II of the paper: what follows the reference in the ARLM's sequence.
    arlm_input: ArlmInput = "interleaved"
    voice_vector: bool = False
    reference_heads: int = 0  # of the attention to the reference that the voice vector may add
    mel_centre_db: float = 0.0
    mel_unit_db: float = 1.0
    top_k: int = 25
    reference_seconds: float = 5.0
    prefix_seconds: float = 5.0  # the end of the reference that SELM and ARLM attend to
    context_seconds: float = 15.0  # the longest seen in training, and the export's default

    def __post_init__(self) -> None:
        switches = {
            "codec": CODECS,
            "history": get_args(History),
            "arlm_input": get_args(ArlmInput),
        }
        for name, choices in switches.items():
            if getattr(self, name) not in choices:
                raise SettingError(f"unknown {name} {getattr(self, name)!r}")
        if not 1 <= self.top_k <= self.codebook_size:
            raise SettingError("top_k must be from 1 to codebook_size")
        heads = self.reference_heads
        if heads and (heads < 0 or self.dimension % heads or not self.voice_vector):
            raise SettingError("reference_heads must divide dimension, and needs voice_vector")
        if self.arlm_input != "interleaved" and not self.generative:
            raise SettingError("only a generative codec leaves a choice of arlm_input")

    @property
    def generative(self) -> bool:
        return CODECS[self.codec].generative

    @property
    def objectives(self) -> dict[str, str]:
        if self.generative:
            return {"teacher": "teacher", "flc": "flc", "dpo": "dpo"}
        return {"teacher": "filter"}

    @property
    def prefix_frames(self) -> int:
        """The mel frames at the end of the reference that the language models attend to."""
        return min(frames_covering(round(self.prefix_seconds * SAMPLE_RATE)), self.reference_frames)

    def chunking(
        self, chunk_ms: int | None, context_seconds: float | None = None
    ) -> Chunking | Offline:
        if chunk_ms is None:
            raise SettingError("StarTSE always streams, files too. Leave out --offline.")
        default = max(self.context_seconds, chunk_ms / 1000)
        return Chunking(chunk_ms, default if context_seconds is None else context_seconds)

    def require_cacheable(self) -> None:
        """Two of the paper's ablations can be trained, but not run as steps of fixed cost."""
        if self.arlm_input == "sequential":
            raise SettingError(
                "A sequential ARLM puts each new chunk before all of the tokens, so its cache "
                'cannot be appended to. Train with arlm_input = "interleaved" or "reference".'
            )
        CODECS[self.codec].require_cacheable(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        values = values | {name: StackConfig(**values[name]) for name in STACKS}
        return cls(**values)


PRESETS = {
    "paper": ModelConfig(
        encoder=StackConfig(512, 8, 2048, 6),
        selm=StackConfig(512, 8, 2048, 10),
        arlm=StackConfig(512, 8, 2048, 6),
    ),
    "starter": ModelConfig(
        encoder=StackConfig(160, 5, 384, 3, conv_kernel=7),
        selm=StackConfig(64, 2, 128, 1),
        arlm=StackConfig(160, 5, 384, 6, conv_kernel=5),
        dimension=160,
        codec="envelope",
        codec_width=256,
        refiner_width=32,
        codebooks=2,
        codebook_size=64,
        voice_vector=True,
        reference_heads=4,
        mel_centre_db=-40.0,
        mel_unit_db=20.0,
        top_k=1,
        prefix_seconds=0.25,
        context_seconds=2.4,
    ),
    "tiny": ModelConfig(
        encoder=StackConfig(16, 2, 32, 1, conv_kernel=3),
        selm=StackConfig(32, 2, 32, 2),
        arlm=StackConfig(16, 2, 32, 2),
        dimension=16,
        codec_width=2,
        codebooks=2,
        codebook_size=32,
        top_k=4,
        reference_seconds=1.5,
        context_seconds=2.0,
    ),
}
