"""StarTSE's parts, and its whole-sequence forward: what trains, and what streaming must equal."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from streamtse.chunking import MEL_HOP, Chunking, Offline
from streamtse.model.base import Expected
from streamtse.model.cache.layout import Layout
from streamtse.model.cache.sequence import Prefix, WholeSequence
from streamtse.model.layers.features import after_silence
from streamtse.model.layers.markers import marked
from streamtse.model.layers.stack import LAST, Memory, Stack, sinusoids
from streamtse.model.startse.config import ModelConfig
from streamtse.model.startse.parts import Network
from streamtse.model.startse.speaker import VoiceVector

# A SELM block opens with the previous chunk's last frame, which the first chunk lacks.
SELM_PADDING = 1


class Enrolment(NamedTuple):
    """What is kept of a reference: each language model's KV prefix, and the speaker embedding."""

    selm: Prefix
    arlm: Prefix
    speaker: dict[str, Tensor]  # the state of `VoiceVector`, or empty if the model has none


class Outputs(NamedTuple):
    """The result of each stage of the whole-sequence forward."""

    enrolment: Enrolment
    context: Tensor  # [slots, mel frames, dimension]
    logits: Tensor  # [slots, codec frames, 2, codebook_size]
    latents: Tensor


class StarTSE(Network):
    """The streaming model. Each chunk attends to the reference and to recent chunks."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        sizes = config.dimension, config.reference_heads
        self.voice_vector = VoiceVector(*sizes) if config.voice_vector else None

    def layouts(self, chunking: Chunking) -> dict[str, Layout]:
        """For each stack, how many positions a chunk takes and which of them attend to which."""
        prefix, blocks = self.config.prefix_frames + 1, chunking.blocks
        frames = chunking.mel_frames + self.codec.frames(chunking)
        refined = self.codec.frames(chunking) if self.config.arlm_input == "reference" else frames
        return {
            "encoder": Layout(chunking.mel_frames, blocks),
            "selm": Layout(frames + 1, blocks, prefix),
            "arlm": Layout(refined, blocks, prefix, causal=False),
        }

    # What the whole-sequence forward and the cached steps have in common.

    def enroll(self, features: Tensor, frames: Tensor) -> Enrolment:
        """Read references whose last `frames` [slots] frames are real and the rest padding."""
        count = features.shape[1]
        padding = (count - frames)[:, None]
        encoded = self.encoder(features, WholeSequence(Layout(count), features, padding=padding))
        present = torch.arange(count, device=frames.device) >= padding
        speaker = self.voice_vector.enroll(encoded, present) if self.voice_vector else {}

        kept = encoded[:, -self.config.prefix_frames :]
        x = marked(kept, self.separator)
        positions, dimension = x.shape[1:]
        length = (frames + 1).clamp(max=positions)
        empty = (positions - length)[:, None]
        position = (torch.arange(positions, device=x.device) - empty).clamp(min=0)
        absolute = F.embedding(position, sinusoids(range(positions), dimension, x.device))

        def prefix(stack: Stack, x: Tensor, causal: bool) -> Prefix:
            memory = WholeSequence(Layout(positions, causal=causal), x, padding=empty)
            stack(x, memory, LAST)
            return Prefix(memory.layers, length)

        return Enrolment(
            prefix(self.selm, x, causal=True),
            prefix(self.arlm, x * math.sqrt(dimension) + absolute, causal=False),
            speaker,
        )

    def encode(self, features: Tensor, speaker: Mapping[str, Tensor], memory: Memory) -> Tensor:
        """Encode log-mel frames [slots, frames, MEL_BANDS] as [slots, frames, dimension]."""
        encoded = self.encoder(features, memory)
        return self.voice_vector(encoded, speaker) if self.voice_vector else encoded

    def selm_prompt(self, last_tokens: Tensor, context: Tensor) -> Tensor:
        """Build SELM's prefill for a chunk: the last tokens, the encoded chunk and a marker."""
        task = self.task.expand(*context.shape[:-2], 1, -1)
        return torch.cat([self.codebooks(last_tokens), context, task], -2)

    def arlm_chunk(self, context: Tensor, tokens: Tensor) -> Tensor:
        """Build the ARLM's input for a chunk, from its encoded frames and its tokens."""
        block = self.arlm_block(context, tokens)
        return (
            block[..., -tokens.shape[-2] :, :] if self.config.arlm_input == "reference" else block
        )

    # The whole-sequence forward, stage by stage.

    def context(self, features: Tensor, enrolment: Enrolment, chunking: Chunking) -> Tensor:
        """Encode a whole mixture's log-mel frames, masked as a stream would see them."""
        memory = WholeSequence(self.layouts(chunking)["encoder"], features)
        return self.encode(features, enrolment.speaker, memory)

    def logits(
        self, context: Tensor, tokens: Tensor, enrolment: Enrolment, chunking: Chunking
    ) -> Tensor:
        """Give SELM's logits [slots, frames, 2, size], each from the `tokens` before its frame."""
        previous = F.pad(tokens, (0, 0, 1, -1)).unflatten(1, (-1, self.codec.frames(chunking)))
        context = context.unflatten(1, (-1, chunking.mel_frames))
        prompt = self.selm_prompt(previous[:, :, :1], context)
        x = torch.cat([prompt, self.codebooks(previous[:, :, 1:])], 2).flatten(1, 2)
        memory = WholeSequence(self.layouts(chunking)["selm"], x, enrolment.selm, SELM_PADDING)
        blocks = self.selm(x, memory).unflatten(1, (context.shape[1], -1))
        return self.token_logits(blocks[:, :, -self.codec.frames(chunking) :].flatten(1, 2))

    def latents(
        self, context: Tensor, tokens: Tensor, enrolment: Enrolment, chunking: Chunking
    ) -> Tensor:
        """Give the ARLM's latents [slots, frames, dimension], which the codec decodes."""
        context = context.unflatten(1, (-1, chunking.mel_frames))
        tokens = tokens.unflatten(1, (-1, self.codec.frames(chunking)))
        if self.config.arlm_input == "sequential":
            return self._sequential_latents(context, tokens, enrolment.arlm, chunking.blocks)
        x = self.arlm_chunk(context, tokens).flatten(1, 2)
        memory = WholeSequence(self.layouts(chunking)["arlm"], x, enrolment.arlm)
        blocks = self.arlm(x, memory).unflatten(1, (context.shape[1], -1))
        return blocks[:, :, self.codec.latent_positions(chunking)].flatten(1, 2)

    def _sequential_latents(
        self, context: Tensor, tokens: Tensor, prefix: Prefix, blocks: int
    ) -> Tensor:
        """[C(1:t), U(1:t)], read afresh for each chunk."""
        latents = []
        for end in range(1, context.shape[1] + 1):
            kept = slice(max(end - blocks, 0), end)
            x = self.arlm_block(context[:, kept].flatten(1, 2), tokens[:, kept].flatten(1, 2))
            memory = WholeSequence(Layout(x.shape[1], causal=False), x, prefix)
            latents.append(self.arlm(x, memory, slice(-tokens.shape[2], None)))
        return torch.cat(latents, 1)

    def log_mel(self, samples: Tensor) -> Tensor:
        """Turn samples [slots, samples] into features [slots, frames, MEL_BANDS]."""
        return self.features(self.features.spectrum(after_silence(samples)))[0]

    def forward(
        self,
        mixture: Tensor,
        reference: Tensor,
        reference_frames: Tensor,
        tokens: Tensor,
        chunking: Chunking,
    ) -> Outputs:
        """Run whole chunks of `mixture`, teacher-forced on `tokens` [slots, frames, 2]."""
        enrolment = self.enroll(self.log_mel(reference), reference_frames)
        context = self.context(self.log_mel(mixture), enrolment, chunking)
        logits = self.logits(context, tokens, enrolment, chunking)
        latents = self.latents(context, tokens, enrolment, chunking)
        return Outputs(enrolment, context, logits, latents)

    def expected(
        self,
        mixture: Tensor,
        reference: Tensor,
        tokens: Mapping[str, Tensor],
        chunking: Chunking | Offline,
    ) -> Expected:
        stages = self(
            mixture, *self.padded_reference(reference), tokens["tokens"], chunking
        )._asdict()
        enrolment = stages.pop("enrolment")
        return Expected(stages, {"selm": enrolment.selm, "arlm": enrolment.arlm})

    def _all_latents(
        self, mixture: Tensor, reference: Tensor, tokens: Tensor, chunking: Chunking
    ) -> Tensor:
        frames = torch.full((len(mixture),), reference.shape[1] // MEL_HOP)
        return self(mixture, reference, frames, tokens, chunking).latents
