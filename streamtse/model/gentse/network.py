"""GenTSE's whole-sequence forward: what trains, and what its cached steps must equal.

Each stage reads [reference, marker, mixture, marker, its tokens], causally. The acoustic stage has
the semantic tokens and a third marker before its own.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.chunking import GENTSE_HOP, GRID_SAMPLES, Chunking, Offline
from streamtse.model.base import Expected, Model
from streamtse.model.cache.layout import Layout
from streamtse.model.cache.sequence import WholeSequence
from streamtse.model.codecs.level import levelled_whole
from streamtse.model.codecs.simcodec import SimCodec
from streamtse.model.gentse.config import GenConfig
from streamtse.model.layers.markers import marked, task_first
from streamtse.model.layers.stack import Stack
from streamtse.specs import CodecSpec

STAGES = ("semantic", "acoustic")
SPEECH_RMS = 0.05  # the level at which both codecs hear everything


class GenOutputs(NamedTuple):
    context: Tensor  # the mixture's WavLM and DAC frames, side by side
    semantic_logits: Tensor  # [slots, frames, 1, size]
    acoustic_logits: Tensor


def unit_power(samples: Tensor) -> Tensor:
    samples = samples - samples.mean(1, keepdim=True)
    return samples / (samples.square().mean(1, keepdim=True) + 1e-14).sqrt()


def on_grid(samples: Tensor) -> Tensor:
    return F.pad(samples, (0, -samples.shape[1] % GRID_SAMPLES))


class Inputs(nn.Module):
    """What turns one stage's frames and tokens into its sequence."""

    def __init__(self, frame_width: int, size: int, width: int) -> None:
        super().__init__()
        self.norm, self.frames = nn.LayerNorm(frame_width), nn.Linear(frame_width, width)
        self.separator, self.task = (nn.Parameter(torch.randn(width)) for _ in range(2))
        self.entries = nn.Parameter(torch.randn(size, width))

    def heard(self, reference: Tensor, mixture: Tensor) -> Tensor:
        first, second = (self.frames(self.norm(x)) for x in (reference, mixture))
        return marked(first, self.separator, second)

    def spoken(self, previous: Tensor) -> Tensor:
        return task_first(self.task, F.embedding(previous, self.entries))


class GenTSE(Model):
    config: GenConfig

    def __init__(self, config: GenConfig) -> None:
        from streamtse.model.gentse.front_ends import (
            FrontEnds,  # only this family needs transformers
        )

        super().__init__(config)
        self.encoder = FrontEnds(config.wavlm, config.dac)
        (wavlm, dac), first, second = self.encoder.widths, config.semantic, config.acoustic
        self.centroids = nn.Embedding(config.semantic_size, wavlm)
        self.semantic_inputs = Inputs(wavlm, config.semantic_size, first.width)
        self.semantic = Stack(first, first.width, config.semantic_size)
        self.acoustic_inputs = Inputs(dac, config.codec.size, second.width)
        # The semantic tokens as the acoustic stage reads them, after a marker.
        self.meanings = nn.Embedding(config.semantic_size + 1, second.width)
        self.acoustic = Stack(second, second.width, config.codec.size)
        self.codec = SimCodec(config.codec)

    @property
    def codec_spec(self) -> CodecSpec:
        return self.codec.spec

    def inputs_of(self, stage: str) -> Inputs:
        return self.semantic_inputs if stage == "semantic" else self.acoustic_inputs

    def vocabularies(self) -> dict[str, Tensor]:
        return {stage: self.inputs_of(stage).entries[None] for stage in STAGES}

    # Pieces that the whole-sequence forward and the cached steps have in common.

    def encode(self, samples: Tensor) -> Tensor:
        x = unit_power(samples)
        return torch.cat([self.encoder.semantic(x), self.encoder.acoustic(x * SPEECH_RMS)], 2)

    def sequence(
        self,
        stage: str,
        reference: Tensor,
        context: Tensor,
        previous: Tensor,
        semantic: Tensor | None,
    ) -> Tensor:
        """`previous` is a place that stands for the task, then the stage's tokens so far."""
        inputs, index = self.inputs_of(stage), STAGES.index(stage)
        parts = [
            inputs.heard(*(x.split(self.encoder.widths, 2)[index] for x in (reference, context)))
        ]
        if semantic is not None:
            parts.append(self.meanings(F.pad(semantic + 1, (1, 0))))
        return torch.cat([*parts, inputs.spoken(previous)], 1)

    # The whole-sequence forward.

    def semantic_frames(self, clean: Tensor) -> Tensor:
        """What the centroids quantise."""
        return self.encoder.semantic(unit_power(clean))

    def acoustic_frames(self, clean: Tensor) -> Tensor:
        """What the codec's entries quantise."""
        return self.codec.encode(unit_power(clean) * SPEECH_RMS)

    def logits(
        self, stage: str, reference: Tensor, context: Tensor, tokens: dict[str, Tensor]
    ) -> Tensor:
        """Each frame's logits [slots, frames, size], given the stage's tokens before it."""
        previous, semantic = F.pad(tokens[stage], (1, -1)), tokens["semantic"]
        given = semantic if stage == "acoustic" else None
        x = self.sequence(stage, reference, context, previous, given)
        memory = WholeSequence(Layout(x.shape[1]), x)
        return self.get_submodule(stage)(x, memory, slice(-previous.shape[1], None))

    def forward(self, mixture: Tensor, reference: Tensor, tokens: dict[str, Tensor]) -> GenOutputs:
        reference, context = self.encode(on_grid(reference)), self.encode(mixture)
        logits = (self.logits(stage, reference, context, tokens)[:, :, None] for stage in STAGES)
        return GenOutputs(context, *logits)

    def calibration_forward(
        self, mixture: Tensor, reference: Tensor, chunking: Any, draw: Any
    ) -> None:
        shape = len(mixture), mixture.shape[1] // GENTSE_HOP
        tokens = {name: draw(x.shape[1], shape) for name, x in self.vocabularies().items()}
        self(mixture, reference, tokens)
        self.decode(tokens["acoustic"], mixture, chunking)

    def decode(self, tokens: Tensor, mixture: Tensor, chunking: Chunking | Offline) -> Tensor:
        """Turn acoustic tokens [slots, frames] into samples, at the codec's own level."""
        return self.codec.decode(F.embedding(tokens, self.codec.entries), mixture, chunking)

    def expected(
        self,
        mixture: Tensor,
        reference: Tensor,
        tokens: Mapping[str, Tensor],
        chunking: Chunking | Offline,
    ) -> Expected:
        by_stage = {stage: tokens[f"{stage}_tokens"][..., 0] for stage in STAGES}
        return Expected(self(mixture, reference, by_stage)._asdict())

    def decode_stages(
        self, stages: Mapping[str, Tensor], mixture: Tensor, chunking: Chunking | Offline
    ) -> Tensor:
        assert isinstance(chunking, Offline)
        decoded = self.decode(stages["acoustic_tokens"][..., 0], mixture, chunking)
        return levelled_whole(decoded, mixture, chunking.overlap_samples)
