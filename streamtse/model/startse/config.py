"""Model sizes and switches, and the presets."""

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from streamtse.chunking import (
    OFFLINE_CONTEXT_SECONDS,
    SAMPLE_RATE,
    Chunking,
    Offline,
    frames_covering,
)
from streamtse.errors import SettingError

MEL_BANDS = 128
TOKENS_PER_FRAME = 2
STACKS = ("encoder", "selm", "arlm")
# LauraTSE's quality falls fast below this (Table I of StarTSE's paper).
LAURATSE_MIN_CHUNK_MS = 560
# Live, LauraTSE reads its whole window again for each chunk, so the default is short.
LAURATSE_WINDOW_SECONDS = 1.68
Family = Literal["startse", "lauratse"]
Codec = Literal["seanet", "envelope"]
ArlmInput = Literal["interleaved", "sequential", "reference"]
History = Literal["none", "one", "full"]


@dataclass(frozen=True)
class StackConfig:
    width: int
    heads: int
    feed_forward: int
    layers: int
    conv_kernel: int = 0  # the Conformer's causal convolution module; 0 leaves it out

    def __post_init__(self) -> None:
        if self.heads < 1 or self.width % self.heads or self.conv_kernel == 1:
            raise SettingError("heads must divide width, and conv_kernel cannot be 1")


@dataclass(frozen=True)
class ModelConfig:
    encoder: StackConfig
    selm: StackConfig
    arlm: StackConfig
    family: Family = "startse"
    dimension: int = 128  # of encoded frames, codebook vectors and latents
    codec: Codec = "seanet"
    codec_width: int = 32  # SEANet's narrowest stage, or the envelope decoder's hidden layer
    refiner_width: int = 0  # channels of the envelope decoder's U-Net; 0 leaves it out
    codebooks: int = 32
    codebook_size: int = 1024
    history: History = "one"  # earlier chunks of latents that the SEANet decoder reads again
    # Table II of the paper: what follows the reference in the ARLM's sequence.
    arlm_input: ArlmInput = "interleaved"
    voice_vector: bool = False
    mel_centre_db: float = 0.0
    mel_unit_db: float = 1.0
    top_k: int = 25
    reference_seconds: float = 5.0
    prefix_seconds: float = 5.0  # the end of the reference that SELM and ARLM attend to
    context_seconds: float = 15.0  # the longest seen in training, and the export's default

    def __post_init__(self) -> None:
        switches = {"family": Family, "codec": Codec, "history": History, "arlm_input": ArlmInput}
        for name, choices in switches.items():
            if getattr(self, name) not in get_args(choices):
                raise SettingError(f"unknown {name} {getattr(self, name)!r}")
        if not 1 <= self.top_k <= self.codebook_size:
            raise SettingError("top_k must be from 1 to codebook_size")
        if self.arlm_input != "interleaved" and (self.family, self.codec) != ("startse", "seanet"):
            raise SettingError("only StarTSE with the seanet codec has a choice of arlm_input")

    @property
    def generative(self) -> bool:
        """Whether speech is made anew from tokens, and not filtered from the mixture."""
        return self.codec != "envelope"

    @property
    def reference_frames(self) -> int:
        return frames_covering(round(self.reference_seconds * SAMPLE_RATE))

    @property
    def prefix_frames(self) -> int:
        return min(frames_covering(round(self.prefix_seconds * SAMPLE_RATE)), self.reference_frames)

    def chunking(
        self, chunk_ms: int | None, context_seconds: float | None = None
    ) -> Chunking | Offline:
        """With no chunk, the model is to run offline."""
        if chunk_ms is None:
            if self.family == "startse":
                raise SettingError(
                    "StarTSE and the starter always stream, files too. Leave out --offline."
                )
            return Offline(OFFLINE_CONTEXT_SECONDS if context_seconds is None else context_seconds)
        default = max(self.context_seconds, chunk_ms / 1000)
        if self.family == "lauratse":
            if chunk_ms < LAURATSE_MIN_CHUNK_MS:
                raise SettingError(
                    f"LauraTSE's quality falls fast with chunks under {LAURATSE_MIN_CHUNK_MS} ms "
                    f"(Table I of StarTSE's paper). Use --chunk {LAURATSE_MIN_CHUNK_MS} or more."
                )
            default = max(LAURATSE_WINDOW_SECONDS, 2 * chunk_ms / 1000)
        return Chunking(chunk_ms, default if context_seconds is None else context_seconds)

    def require_cacheable(self) -> None:
        """Two of the paper's ablations can be trained, but not run as steps of fixed cost."""
        if self.arlm_input == "sequential":
            raise SettingError(
                "A sequential ARLM puts each new chunk before all of the tokens, so its cache "
                'cannot be appended to. Train with arlm_input = "interleaved" or "reference".'
            )
        if self.codec == "seanet" and self.history == "full":
            raise SettingError(
                "A codec with full history grows with the stream, so it runs only in PyTorch's "
                'whole-sequence forward. Set history to "one" or "none".'
            )

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "ModelConfig":
        values = values | {name: StackConfig(**values[name]) for name in STACKS}
        return cls(**values)


PRESETS = {
    "paper": ModelConfig(
        encoder=StackConfig(512, 8, 2048, 6),
        selm=StackConfig(512, 8, 2048, 10),
        arlm=StackConfig(512, 8, 2048, 6),
    ),
    "envelope": ModelConfig(
        encoder=StackConfig(160, 5, 384, 2, conv_kernel=7),
        selm=StackConfig(64, 2, 128, 1),
        arlm=StackConfig(160, 5, 384, 3, conv_kernel=5),
        dimension=160,
        codec="envelope",
        codec_width=256,
        refiner_width=24,
        codebooks=2,
        codebook_size=64,
        voice_vector=True,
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
PRESETS["lauratse"] = replace(PRESETS["paper"], family="lauratse")
