"""What every family's model offers, and the parts that StarTSE and its parent LauraTSE share."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from streamtse.chunking import CODEC_HOP, Chunking
from streamtse.model.codecs.funcodec import DELAY_SAMPLES, EnvelopeCodec, SeanetCodec
from streamtse.model.layers.codebooks import Codebooks
from streamtse.model.layers.features import Features, after_silence
from streamtse.model.layers.stack import Stack, sinusoids
from streamtse.model.startse.config import MEL_BANDS, TOKENS_PER_FRAME, ModelConfig

Draw = Callable[[int, tuple[int, ...]], Tensor]  # tokens below a size, in a shape


def marked(before: Tensor, marker: Tensor, *after: Tensor) -> Tensor:
    """Sequences [slots, places, width], joined with a marker after the first."""
    return torch.cat([before, marker.expand(before.shape[0], 1, -1), *after], 1)


def task_first(task: Tensor, previous: Tensor) -> Tensor:
    """Each frame reads the one before it. The first has none, and reads the task instead."""
    first = torch.arange(previous.shape[1], device=previous.device)[:, None] == 0
    return torch.where(first, task, previous)


class Model(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.untrained = False  # set on weights that are only a starting point for training

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def vocabularies(self) -> dict[str, Tensor]:
        """For each language model, the vectors [books, size, any] whose sum is a frame's input."""
        raise NotImplementedError

    def calibration_forward(
        self, mixture: Tensor, reference: Tensor, chunking: Chunking, draw: Draw
    ) -> None:
        """Run every layer that a bundle has, on drawn tokens."""
        raise NotImplementedError


class Network(Model):
    config: ModelConfig

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        dimension = config.dimension
        self.features = Features(config)
        self.encoder = Stack(config.encoder, MEL_BANDS, dimension)
        self.separator = nn.Parameter(torch.randn(dimension))
        self.task = nn.Parameter(torch.randn(dimension))
        self.codebooks = Codebooks(config)
        # The extra class is LauraTSE's end token.
        classes = TOKENS_PER_FRAME * (config.codebook_size + 1)
        self.selm = Stack(config.selm, dimension, classes, relu=True)
        self.arlm = Stack(config.arlm, dimension, dimension)
        self.codec = SeanetCodec(config) if config.codec == "seanet" else EnvelopeCodec(config)

    def vocabularies(self) -> dict[str, Tensor]:
        return {"selm": self.codebooks.entries[:TOKENS_PER_FRAME]}

    def calibration_forward(
        self, mixture: Tensor, reference: Tensor, chunking: Chunking, draw: Draw
    ) -> None:
        shape = len(mixture), mixture.shape[1] // CODEC_HOP, TOKENS_PER_FRAME
        tokens = draw(self.config.codebook_size, shape)
        self.decode(self._all_latents(mixture, reference, tokens, chunking), mixture, chunking)

    def _all_latents(
        self, mixture: Tensor, reference: Tensor, tokens: Tensor, chunking: Chunking
    ) -> Tensor:
        raise NotImplementedError

    def token_logits(self, selm_output: Tensor, with_end: bool = False) -> Tensor:
        logits = selm_output.unflatten(-1, (TOKENS_PER_FRAME, -1))
        return logits if with_end else logits[..., :-1]

    def arlm_block(self, context: Tensor, tokens: Tensor, longest: int | None = None) -> Tensor:
        """[context, tokens], each part with absolute positions from 0.

        Lengths that are not known until run time need a bound, `longest`.
        """
        dimension, parts = self.config.dimension, []
        for x in (context, self.codebooks(tokens)):
            positions = sinusoids(range(longest or x.shape[-2]), dimension, x.device)
            parts.append(x * math.sqrt(dimension) + positions[: x.shape[-2]])
        return torch.cat(parts, -2)

    def decode(self, latents: Tensor, mixture: Tensor, chunking: Chunking) -> Tensor:
        """A whole stream's samples, aligned with the mixture. The last hop is not yet final."""
        mixture = after_silence(mixture)
        if isinstance(self.codec, EnvelopeCodec):
            spectrum = self.features.spectrum(mixture)
            return self.codec(latents, spectrum, chunking.mel_frames)[:, DELAY_SAMPLES:]
        frames, chunks = chunking.codec_frames, latents.shape[1] // chunking.codec_frames
        history = {"none": 0, "one": 1, "full": chunks}[self.config.history]
        samples, loudness = torch.zeros_like(mixture), torch.zeros_like(mixture[:, :1])
        for chunk in range(chunks):
            span = slice(chunk * chunking.samples, (chunk + 1) * chunking.samples + DELAY_SAMPLES)
            window = latents[:, max(chunk - history, 0) * frames : (chunk + 1) * frames]
            piece, loudness = self.codec(window, mixture[:, span], loudness)
            samples[:, span] += piece
        return samples[:, DELAY_SAMPLES:]
