"""GenTSE's whole-sequence forward, which is what trains and what its cached steps must match.

There are two stages, each a causal language model: one generates semantic tokens, and the other
acoustic tokens. Each reads [reference, marker, mixture, marker, its tokens]. The acoustic stage
also reads a third marker and the semantic tokens, just after the mixture.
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

STAGES = ("semantic", "acoustic")
SPEECH_RMS = 0.05  # audio is scaled to this level before DAC or SimCodec encodes it


class GenOutputs(NamedTuple):
    """The encoded mixture and each stage's logits."""

    context: Tensor  # the mixture's WavLM and DAC frames, [slots, frames, both widths]
    semantic_logits: Tensor  # [slots, frames, 1, size]
    acoustic_logits: Tensor  # [slots, frames, 1, size]


def unit_power(samples: Tensor) -> Tensor:
    """Normalise audio [slots, samples] to zero mean and unit power."""
    samples = samples - samples.mean(1, keepdim=True)
    return samples / (samples.square().mean(1, keepdim=True) + 1e-14).sqrt()


def on_grid(samples: Tensor) -> Tensor:
    """Pad audio [slots, samples] on the right to a multiple of GRID_SAMPLES."""
    return F.pad(samples, (0, -samples.shape[1] % GRID_SAMPLES))


class StageInputs(nn.Module):
    """Embeds one stage's conditioning frames and tokens as its language model's input."""

    def __init__(self, frame_width: int, size: int, width: int) -> None:
        super().__init__()
        self.norm, self.frames = nn.LayerNorm(frame_width), nn.Linear(frame_width, width)
        self.separator, self.task = (nn.Parameter(torch.randn(width)) for _ in range(2))
        self.entries = nn.Parameter(torch.randn(size, width))

    def conditioning(self, reference: Tensor, mixture: Tensor) -> Tensor:
        """Project two sets of frames [slots, frames, frame_width], and join them with a marker."""
        first, second = (self.frames(self.norm(x)) for x in (reference, mixture))
        return marked(first, self.separator, second)

    def generated(self, previous: Tensor) -> Tensor:
        """Embed the previous tokens [slots, frames], with the task marker as the first frame."""
        return task_first(self.task, F.embedding(previous, self.entries))


class GenTSE(Model):
    """Generates the target's semantic tokens, then its acoustic tokens, and decodes those."""

    config: GenConfig

    def __init__(self, config: GenConfig) -> None:
        # Imported here, because only this family needs `transformers`.
        from streamtse.model.gentse.front_ends import FrontEnds

        super().__init__(config)
        self.encoder = FrontEnds(config.wavlm, config.dac)
        (wavlm, dac), first, second = self.encoder.widths, config.semantic, config.acoustic
        self.centroids = nn.Embedding(config.semantic_size, wavlm)
        self.semantic_inputs = StageInputs(wavlm, config.semantic_size, first.width)
        self.semantic = Stack(first, first.width, config.semantic_size)
        self.acoustic_inputs = StageInputs(dac, config.codec.size, second.width)
        # The semantic embedding: the acoustic stage's vectors for a marker (row 0) and for each
        # semantic token. Checkpoints store it under this name.
        self.meanings = nn.Embedding(config.semantic_size + 1, second.width)
        self.acoustic = Stack(second, second.width, config.codec.size)
        self.codec = SimCodec(config.codec)

    def inputs_of(self, stage: str) -> StageInputs:
        """Return the input embeddings of the stage "semantic" or "acoustic"."""
        return self.semantic_inputs if stage == "semantic" else self.acoustic_inputs

    def vocabularies(self) -> dict[str, Tensor]:
        return {stage: self.inputs_of(stage).entries[None] for stage in STAGES}

    # Methods that the whole-sequence forward and the cached steps share.

    def encode(self, samples: Tensor) -> Tensor:
        """Encode audio [slots, samples] to WavLM and DAC frames [slots, frames, both widths]."""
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
        """Build a stage's input [slots, positions, width] from the encoded reference and mixture.

        `previous` [slots, frames] is a placeholder for the task marker, followed by the stage's
        tokens so far. `semantic` [slots, frames] is given only to the acoustic stage.
        """
        inputs, index = self.inputs_of(stage), STAGES.index(stage)
        parts = [
            inputs.conditioning(
                *(x.split(self.encoder.widths, 2)[index] for x in (reference, context))
            )
        ]
        if semantic is not None:
            parts.append(self.meanings(F.pad(semantic + 1, (1, 0))))
        return torch.cat([*parts, inputs.generated(previous)], 1)

    # The whole-sequence forward.

    def semantic_frames(self, clean: Tensor) -> Tensor:
        """Encode [slots, samples] to the frames [slots, frames, width] behind semantic tokens."""
        return self.encoder.semantic(unit_power(clean))

    def acoustic_frames(self, clean: Tensor) -> Tensor:
        """Encode [slots, samples] to the frames [slots, frames, width] behind acoustic tokens."""
        return self.codec.encode(unit_power(clean) * SPEECH_RMS)

    def logits(
        self, stage: str, reference: Tensor, context: Tensor, tokens: dict[str, Tensor]
    ) -> Tensor:
        """Return each frame's logits [slots, frames, size], given the stage's earlier tokens."""
        previous, semantic = F.pad(tokens[stage], (1, -1)), tokens["semantic"]
        given = semantic if stage == "acoustic" else None
        x = self.sequence(stage, reference, context, previous, given)
        memory = WholeSequence(Layout(x.shape[1]), x)
        return self.get_submodule(stage)(x, memory, slice(-previous.shape[1], None))

    def forward(self, mixture: Tensor, reference: Tensor, tokens: dict[str, Tensor]) -> GenOutputs:
        """Run audio [slots, samples], teacher-forced on each stage's tokens [slots, frames]."""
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
