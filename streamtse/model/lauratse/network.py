"""LauraTSE's whole-sequence forward: what its cached steps must equal.

It reads a passage of mixture whole, in both directions, so nothing carries over to the next one.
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
    context: Tensor  # the encoded mixture
    logits: Tensor  # [slots, frames, 2, codebook_size]
    latents: Tensor


def _seeing_all(x: Tensor) -> WholeSequence:
    return WholeSequence(Layout(x.shape[1], causal=False), x)


class LauraTSE(Network):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.start = nn.Parameter(torch.randn(config.dimension))

    # Pieces that the whole-sequence forward and the cached steps have in common.

    def log_mel(self, padded: Tensor) -> Tensor:
        """Decibels against the loudest point of a signal that has a hop of zeros at each end."""
        db = self.features.mel_db(self.features.spectrum(padded)).clamp(min=FLOOR_DB)
        return self.features.relative(db, db.amax((1, 2))[:, None])

    def joined(self, reference: Tensor, context: Tensor) -> Tensor:
        return marked(reference, self.separator, context)

    def selm_prefix(self, reference: Tensor, context: Tensor) -> Tensor:
        """The places that see each other. The task and the frames follow them causally."""
        start = self.start.expand(context.shape[0], 1, -1)
        return torch.cat([start, self.joined(reference, context)], 1)

    def selm_inputs(self, previous: Tensor) -> Tensor:
        return task_first(self.task, self.codebooks(previous))

    # The whole-sequence forward.

    def encode(self, samples: Tensor) -> Tensor:
        features = self.log_mel(F.pad(samples, (MEL_HOP, MEL_HOP - samples.shape[1] % MEL_HOP)))
        return self.encoder(features, _seeing_all(features))

    def forward(self, mixture: Tensor, reference: Tensor, tokens: Tensor) -> LauraOutputs:
        """Teacher-forced on `tokens` [slots, frames, 2]."""
        reference, context = self.encode(reference), self.encode(mixture)
        x = self.selm_prefix(reference, context)
        self.selm(x, memory := _seeing_all(x))
        prefix = Prefix(memory.layers, torch.full((len(x),), x.shape[1], device=x.device))
        x = self.selm_inputs(F.pad(tokens, (0, 0, 1, -1)))
        logits = self.token_logits(self.selm(x, WholeSequence(Layout(x.shape[1]), x, prefix)))
        x = self.arlm_block(self.joined(reference, context), tokens)
        latents = self.arlm(x, _seeing_all(x), slice(-tokens.shape[1], None))
        return LauraOutputs(context, logits, latents)

    def expected(
        self,
        mixture: Tensor,
        reference: Tensor,
        tokens: Mapping[str, Tensor],
        chunking: Chunking | Offline,
    ) -> Expected:
        """Live, run the window that each chunk ends, and keep that chunk's part of it."""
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
