"""The modules that StarTSE and its parent LauraTSE share."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.chunking import Chunking, Offline
from streamtse.model.base import Model, RandomTokens
from streamtse.model.codecs.base import Codec
from streamtse.model.codecs.level import levelled_whole
from streamtse.model.codecs.registry import CODECS
from streamtse.model.layers.codebooks import Codebooks
from streamtse.model.layers.features import MEL_BANDS, Features
from streamtse.model.layers.stack import Stack, sinusoids
from streamtse.model.startse.config import TOKENS_PER_FRAME, ModelConfig


class Network(Model):
    """The Conformer encoder, the two language models (SELM and ARLM) and the codec."""

    config: ModelConfig

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        dimension = config.dimension
        self.features = Features(config.mel_centre_db, config.mel_unit_db)
        self.encoder = Stack(config.encoder, MEL_BANDS, dimension)
        self.separator = nn.Parameter(torch.randn(dimension))
        self.task = nn.Parameter(torch.randn(dimension))
        self.codebooks = Codebooks(config.codebooks, config.codebook_size, dimension)
        # The extra class is LauraTSE's end token.
        classes = TOKENS_PER_FRAME * (config.codebook_size + 1)
        self.selm = Stack(config.selm, dimension, classes, relu=True)
        self.arlm = Stack(config.arlm, dimension, dimension)
        self.codec: Codec = CODECS[config.codec](config)
        self.codec.own_codebooks(self.codebooks)

    def vocabularies(self) -> dict[str, Tensor]:
        return {"selm": self.codebooks.entries[:TOKENS_PER_FRAME]}

    def calibration_forward(
        self, mixture: Tensor, reference: Tensor, chunking: Chunking, draw: RandomTokens
    ) -> None:
        shape = len(mixture), mixture.shape[1] // self.codec.spec.hop, TOKENS_PER_FRAME
        tokens = draw(self.config.codebook_size, shape)
        self.codec.decode(
            self._all_latents(mixture, reference, tokens, chunking), mixture, chunking
        )

    def _all_latents(
        self, mixture: Tensor, reference: Tensor, tokens: Tensor, chunking: Chunking
    ) -> Tensor:
        raise NotImplementedError

    def token_logits(self, selm_output: Tensor, with_end: bool = False) -> Tensor:
        """Split SELM's output [..., classes] into logits [..., 2, codebook_size (+ end token)]."""
        logits = selm_output.unflatten(-1, (TOKENS_PER_FRAME, -1))
        return logits if with_end else logits[..., :-1]

    def absolute_positions(self, count: int, device: torch.device) -> Tensor:
        """Return the encodings [count, dimension] of the first positions."""
        return sinusoids(range(count), self.config.dimension, device)

    def arlm_block(self, context: Tensor, tokens: Tensor, longest: int | None = None) -> Tensor:
        """[context, tokens], each part with absolute positions from 0.

        Lengths that are not known until run time need a bound, `longest`.
        """
        dimension, parts = self.config.dimension, []
        for x in (context, self.codebooks(tokens)):
            positions = self.absolute_positions(longest or x.shape[-2], x.device)
            parts.append(x * math.sqrt(dimension) + positions[: x.shape[-2]])
        return torch.cat(parts, -2)

    def decode_stages(
        self, stages: Mapping[str, Tensor], mixture: Tensor, chunking: Chunking | Offline
    ) -> Tensor:
        samples, delay = (
            self.codec.decode(stages["latents"], mixture, chunking),
            self.codec.spec.delay,
        )
        if isinstance(chunking, Offline):
            return levelled_whole(samples, mixture, chunking.overlap_samples)
        return F.pad(samples, (delay, -delay))
