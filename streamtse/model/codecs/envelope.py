"""A codec that filters the mixture. Its tokens are the target's spectral envelope."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.chunking import CODEC_HOP, MEL_HOP, SAMPLE_RATE, Chunking, Offline
from streamtse.model.codecs.base import Codec
from streamtse.model.codecs.refiner import Refiner
from streamtse.model.layers.features import (
    BINS,
    Features,
    Synthesis,
    after_silence,
    decibels,
    frame_shape,
    power,
)
from streamtse.specs import CodecSpec

if TYPE_CHECKING:
    from streamtse.model.startse.config import ModelConfig


class EnvelopeCodec(Codec):
    """Turns the latents and the mixture's spectrum into a filter on that spectrum."""

    generative, conditioning = False, "spectrum"

    def __init__(self, config: "ModelConfig") -> None:
        super().__init__()
        vocabulary = config.codebooks, config.codebook_size
        self.spec = CodecSpec("envelope", SAMPLE_RATE, CODEC_HOP, MEL_HOP, *vocabulary)
        self.dimension = config.dimension
        self.from_latents = nn.Linear(config.dimension, config.codec_width)
        self.from_spectrum = nn.Linear(BINS, config.codec_width)
        self.to_filter = nn.Linear(config.codec_width, BINS)
        self.spectrum_weight = nn.Parameter(torch.zeros(BINS))
        width = config.refiner_width
        self.refiner = Refiner(width, config.dimension) if width else None
        self.features = Features(config.mel_centre_db, config.mel_unit_db)
        self.synthesis = Synthesis()

    def latent_positions(self, chunking: Chunking) -> slice:
        """The latents are read at the frames that they filter, and not at the tokens."""
        return slice(0, chunking.mel_frames)

    def encode(self, samples: Tensor) -> Tensor:
        return self.envelope(self.features(self.features.spectrum(after_silence(samples)))[0])

    def decode(self, latents: Tensor, mixture: Tensor, chunking: Chunking | Offline) -> Tensor:
        spectrum = self.features.spectrum(after_silence(mixture))
        frames = chunking.mel_frames if isinstance(chunking, Chunking) else latents.shape[1]
        logits = self.filter_logits(latents, spectrum)
        return self.synthesise(latents, spectrum, logits, frames)[:, self.spec.delay :]

    def step(
        self, latents: Tensor, conditioning: Tensor, state: Mapping[str, Tensor], first: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        logits = self.filter_logits(latents, conditioning)
        return self.synthesise(latents, conditioning, logits, latents.shape[1]), {}

    def envelope(self, features: Tensor) -> Tensor:
        """Pool log-mel features to the codec's frame rate and width."""
        frames = features.shape[1] * MEL_HOP // CODEC_HOP
        return F.adaptive_avg_pool2d(features, (frames, self.dimension))

    def filter_logits(self, latents: Tensor, spectrum: Tensor) -> Tensor:
        """The logit of each bin's gain, [slots, frames, BINS]."""
        shape = frame_shape(decibels(power(spectrum)))
        hidden = F.silu(self.from_latents(latents) + self.from_spectrum(shape))
        return self.to_filter(hidden) + self.spectrum_weight * shape

    def synthesise(self, latents: Tensor, spectrum: Tensor, logits: Tensor, frames: int) -> Tensor:
        """Filter the mixture, which is in chunks of so many frames, and return its samples."""
        if self.refiner:
            chunks = (x.reshape(-1, frames, x.shape[2]) for x in (latents, spectrum, logits))
            return self.synthesis(self.refiner(*chunks).view_as(spectrum))
        gain = logits.sigmoid()
        return self.synthesis(spectrum * torch.cat([gain, gain], 2))
