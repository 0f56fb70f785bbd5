"""GenTSE's sizes. Those of WavLM and DAC have the names that `transformers` gives them."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from streamtse.chunking import GENTSE_HOP, SEGMENT_SECONDS, Offline
from streamtse.errors import SettingError
from streamtse.model.base import Config
from streamtse.model.layers.stack import StackConfig

Sizes = tuple[int, ...]
LANGUAGE_MODEL = StackConfig(1024, 8, 4096, 12)


def _require_hop(name: str, strides: Sizes) -> None:
    if math.prod(strides) != GENTSE_HOP:
        raise SettingError(f"{name} must give 50 frames a second at 16 kHz, as WavLM-Large does")


@dataclass(frozen=True)
class WavLmShape:
    """The sizes of WavLM. The default is WavLM-Large up to its sixth layer."""

    num_hidden_layers: int = 6
    hidden_size: int = 1024
    num_attention_heads: int = 16
    intermediate_size: int = 4096
    conv_dim: Sizes = (512,) * 7
    conv_kernel: Sizes = (10, 3, 3, 3, 3, 2, 2)
    conv_stride: Sizes = (5, 2, 2, 2, 2, 2, 2)
    conv_bias: bool = False
    feat_extract_norm: str = "layer"
    do_stable_layer_norm: bool = True
    num_conv_pos_embeddings: int = 128
    num_conv_pos_embedding_groups: int = 16
    num_buckets: int = 320
    max_bucket_distance: int = 800
    layer_norm_eps: float = 1e-5
    hidden_act: str = "gelu"
    feat_extract_activation: str = "gelu"

    def __post_init__(self) -> None:
        _require_hop("WavLM", self.conv_stride)


@dataclass(frozen=True)
class DacShape:
    """The sizes of the Descript Audio Codec's (DAC's) encoder. The default is the 16 kHz model."""

    encoder_hidden_size: int = 64
    downsampling_ratios: Sizes = (2, 4, 5, 8)

    def __post_init__(self) -> None:
        _require_hop("DAC", self.downsampling_ratios)


@dataclass(frozen=True)
class SimCodecShape:
    """The sizes of SimCodec."""

    width: int = 512  # of the decoder's first stage; each later one halves it
    dimension: int = 512
    size: int = 8192
    strides: Sizes = (8, 5, 4, 2)  # in the decoder's order
    kernels: Sizes = (3, 7, 11)  # of the residual blocks that run side by side
    dilations: Sizes = (1, 3, 5)

    def __post_init__(self) -> None:
        _require_hop("SimCodec", self.strides)
        if not (
            self.kernels and all(x % 2 for x in self.kernels) and self.width >> len(self.strides)
        ):
            raise SettingError("SimCodec needs odd kernels, and a width that each stage can halve")


@dataclass(frozen=True)
class GenConfig(Config):
    """The sizes of a GenTSE."""

    semantic: StackConfig = LANGUAGE_MODEL
    acoustic: StackConfig = LANGUAGE_MODEL
    wavlm: WavLmShape = WavLmShape()
    dac: DacShape = DacShape()
    codec: SimCodecShape = SimCodecShape()
    family: Literal["gentse"] = "gentse"
    semantic_size: int = 1024
    top_k: int = 16
    reference_seconds: float = 5.0
    context_seconds: float = SEGMENT_SECONDS

    def __post_init__(self) -> None:
        if not 1 <= self.top_k <= min(self.semantic_size, self.codec.size):
            raise SettingError("top_k must be from 1 to the smaller vocabulary's size")
        if self.semantic.conv_kernel or self.acoustic.conv_kernel:
            raise SettingError("GenTSE's language models have no convolution module")

    @property
    def objectives(self) -> dict[str, str]:
        return {"kmeans": "kmeans", "teacher": "teacher", "flc": "flc", "dpo": "dpo"}

    def chunking(self, chunk_ms: int | None, context_seconds: float | None = None) -> Offline:
        if chunk_ms is not None:
            raise SettingError(
                "GenTSE cannot stream: WavLM reads the whole signal, and the second stage starts "
                "only when the first has finished. Use --offline."
            )
        return Offline(self.context_seconds if context_seconds is None else context_seconds)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "GenConfig":
        kinds = {"wavlm": WavLmShape, "dac": DacShape, "codec": SimCodecShape}
        kinds |= {"semantic": StackConfig, "acoustic": StackConfig}
        return cls(**values | {name: shape_from(x, values[name]) for name, x in kinds.items()})


def shape_from(kind: Any, values: dict[str, Any]) -> Any:
    """Build the dataclass `kind` from JSON values, turning lists back into tuples."""
    return kind(**{name: tuple(x) if isinstance(x, list) else x for name, x in values.items()})


GENTSE_PRESETS = {
    "gentse": GenConfig(),
    "gentse-tiny": GenConfig(
        semantic=StackConfig(16, 2, 32, 1),
        acoustic=StackConfig(32, 2, 32, 2),
        wavlm=WavLmShape(
            2,
            16,
            2,
            16,
            (8, 8, 8),
            (10, 16, 8),
            (5, 8, 8),
            num_conv_pos_embeddings=4,
            num_conv_pos_embedding_groups=2,
            num_buckets=16,
            max_bucket_distance=40,
        ),
        dac=DacShape(4, (16, 20)),
        codec=SimCodecShape(16, 8, 48, (64, 5), (3, 5), (3,)),
        semantic_size=24,
        top_k=4,
        reference_seconds=1.5,
        context_seconds=2.0,
    ),
}
