"""LauraTSE's whole-sequence forward, which its cached steps must match.

It attends over a whole segment of the mixture in both directions, so no state carries over from one
segment to the next.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.chunking import MEL_HOP, Chunking, Offline
from streamtse.model.base import Expected
from streamtse.model.cache.layout import Layout
from streamtse.model.cache.sequence import Prefix, WholeSequence
from streamtse.model.layers.markers import marked, task_first
from streamtse.model.startse.config import ModelConfig
from streamtse.model.startse.parts import Network

FLOOR_DB = -100.0


class LauraOutputs(NamedTuple):
    """The output of each of LauraTSE's stages."""

    context: Tensor  # the encoded mixture, [slots, mel frames, dimension]
    logits: Tensor  # [slots, frames, 2, codebook_size]
    latents: Tensor  # [slots, frames, dimension]


def _bidirectional(x: Tensor) -> WholeSequence:
    return WholeSequence(Layout(x.shape[1], causal=False), x)


class LauraTSE(Network):
    """Encodes a reference and a mixture, generates the target's tokens, and refines them."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.start = nn.Parameter(torch.randn(config.dimension))

    # Methods that the whole-sequence forward and the cached steps share.

    def log_mel(self, padded: Tensor) -> Tensor:
        """Return features [slots, mel frames, MEL_BANDS], relative to the signal's loudest point.

        `padded` [slots, samples] must already have a hop of zeros at each end.
        """
        db = self.features.mel_db(self.features.spectrum(padded)).clamp(min=FLOOR_DB)
        return self.features.relative(db, db.amax((1, 2))[:, None])

    def joined(self, reference: Tensor, context: Tensor) -> Tensor:
        """Join the encoded reference and mixture [slots, frames, dimension] with a separator."""
        return marked(reference, self.separator, context)

    def selm_prefix(self, reference: Tensor, context: Tensor) -> Tensor:
        """Return the conditioning [slots, positions, dimension]: start, reference and mixture.

        Attention within it is bidirectional. The task marker and the tokens follow it causally.
        """
        start = self.start.expand(context.shape[0], 1, -1)
        return torch.cat([start, self.joined(reference, context)], 1)

    def selm_inputs(self, previous: Tensor) -> Tensor:
        """Embed the previous tokens [slots, frames, 2], with the task marker as the first frame."""
        return task_first(self.task, self.codebooks(previous))

    # The whole-sequence forward.

    def encode(self, samples: Tensor) -> Tensor:
        """Encode audio [slots, samples] to [slots, mel frames, dimension]."""
        features = self.log_mel(F.pad(samples, (MEL_HOP, MEL_HOP - samples.shape[1] % MEL_HOP)))
        return self.encoder(features, _bidirectional(features))

    def forward(self, mixture: Tensor, reference: Tensor, tokens: Tensor) -> LauraOutputs:
        """Run audio [slots, samples] through each stage, teacher-forced on [slots, frames, 2]."""
        reference, context = self.encode(reference), self.encode(mixture)
        x = self.selm_prefix(reference, context)
        self.selm(x, memory := _bidirectional(x))
        prefix = Prefix(memory.layers, torch.full((len(x),), x.shape[1], device=x.device))
        x = self.selm_inputs(F.pad(tokens, (0, 0, 1, -1)))
        logits = self.token_logits(self.selm(x, WholeSequence(Layout(x.shape[1]), x, prefix)))
        x = self.arlm_block(self.joined(reference, context), tokens)
        latents = self.arlm(x, _bidirectional(x), slice(-tokens.shape[1], None))
        return LauraOutputs(context, logits, latents)

    def expected(
        self,
        mixture: Tensor,
        reference: Tensor,
        tokens: Mapping[str, Tensor],
        chunking: Chunking | Offline,
    ) -> Expected:
        """Return what a bundle must give. When live, each chunk is the end of its own window."""
        chunk = window = mixture.shape[1]
        if isinstance(chunking, Chunking):
            chunk, window = chunking.samples, chunking.context_samples
        hop, parts = self.codec.spec.hop, []
        for end in range(chunk, mixture.shape[1] + 1, chunk):
            start = max(end - window, 0)
            generated = tokens["tokens"][:, start // hop : end // hop]
            outputs = self(mixture[:, start:end], reference, generated)
            counts = chunk // MEL_HOP, chunk // hop, chunk // hop
            parts.append([x[:, -count:] for x, count in zip(outputs, counts, strict=True)])
        joined = LauraOutputs(*(torch.cat(x, 1) for x in zip(*parts, strict=True)))
        return Expected(joined._asdict())

    def _all_latents(
        self, mixture: Tensor, reference: Tensor, tokens: Tensor, chunking: Chunking
    ) -> Tensor:
        return self(mixture, reference, tokens).latents
