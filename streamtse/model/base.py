"""What every model family provides: a config, and a network with a whole-sequence forward."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.chunking import MEL_HOP, SAMPLE_RATE, Chunking, Offline, frames_covering
from streamtse.model.cache.sequence import Prefix
from streamtse.specs import CodecSpec

# Returns random tokens below a vocabulary's size, in a given shape.
RandomTokens = Callable[[int, tuple[int, ...]], Tensor]


class Config:
    """A family's sizes. Each subclass is a frozen dataclass, and is saved in checkpoints."""

    family: str
    top_k: int
    reference_seconds: float
    context_seconds: float

    @property
    def reference_frames(self) -> int:
        """The mel frames in the longest reference."""
        return frames_covering(round(self.reference_seconds * SAMPLE_RATE))

    @property
    def generative(self) -> bool:
        """Whether speech is made anew from tokens, and not filtered from the mixture."""
        return True

    @property
    def saved_in_fp16(self) -> bool:
        """Whether training saves it in FP16. Models that ship do, and lose nothing by it."""
        return not self.generative

    def built_on(self, source: "Config") -> tuple[Self, str]:
        """This config as fitted to a warm start, and the prefix that its weights' names gain."""
        return self, ""

    @property
    def objectives(self) -> dict[str, str]:
        """For each training phase that it has, the name of the objective that trains it."""
        raise NotImplementedError

    def chunking(
        self, chunk_ms: int | None, context_seconds: float | None = None
    ) -> Chunking | Offline:
        """Check an export's chunk and context, and fill in the default. No chunk means offline."""
        raise NotImplementedError

    def require_cacheable(self) -> None:
        """Refuse settings that can be trained, but not run as steps of fixed cost."""

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Rebuild a config from `dataclasses.asdict`."""
        return cls(**values)


class Expected(NamedTuple):
    """What a bundle's graphs must give, according to the whole-sequence forward."""

    stages: dict[str, Tensor]  # by the name of the graphs' output, each [1, frames, ...]
    prefixes: Mapping[str, Prefix] = {}  # what enrolment leaves in each stack's KV cache


class Model(nn.Module):
    """A family's network. Shared code calls only these methods."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.untrained = False  # set on weights that are only a starting point for training

    @property
    def device(self) -> torch.device:
        """The device that the weights are on."""
        return next(self.parameters()).device

    @property
    def codec_spec(self) -> CodecSpec:
        """The codec's timing and vocabulary."""
        codec: Any = self.get_submodule("codec")
        return dataclasses.replace(codec.spec, generative=codec.generative)

    def vocabularies(self) -> dict[str, Tensor]:
        """For each language model, the vectors [books, size, any] whose sum is a frame's input."""
        raise NotImplementedError

    def calibration_forward(
        self, mixture: Tensor, reference: Tensor, chunking: Chunking, draw: RandomTokens
    ) -> None:
        """Run every layer that a bundle has, on audio [rows, samples] and random tokens."""
        raise NotImplementedError

    def expected(
        self,
        mixture: Tensor,
        reference: Tensor,
        tokens: Mapping[str, Tensor],
        chunking: Chunking | Offline,
    ) -> Expected:
        """Run audio [1, samples] with no cache, teacher-forced on the tokens that a bundle drew."""
        raise NotImplementedError

    def decode_stages(
        self, stages: Mapping[str, Tensor], mixture: Tensor, chunking: Chunking | Offline
    ) -> Tensor:
        """The samples [1, samples] that the codec's graphs must give after these stages."""
        raise NotImplementedError

    def padded_reference(self, reference: Tensor) -> tuple[Tensor, Tensor]:
        """Pad [rows, samples] on the left, as a stream does. Also return its frames [rows]."""
        padding = self.config.reference_frames * MEL_HOP - reference.shape[1]
        frames = torch.full((len(reference),), frames_covering(reference.shape[1]))
        return F.pad(reference, (padding, 0)), frames
