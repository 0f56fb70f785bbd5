"""The two ways from the ARLM's latents to sound.

A codec is given a chunk of the mixture with one hop of history in front. It returns a piece of the
same span whose first hop fades in and whose last fades out, so pieces join by overlap-add. The
last hop is what a stream holds back.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.chunking import CODEC_HOP, MEL_HOP, Chunking
from streamtse.model.codecs.level import limit, matching_gain
from streamtse.model.codecs.refiner import Refiner
from streamtse.model.codecs.seanet import SeanetDecoder, SeanetEncoder
from streamtse.model.layers.features import BINS, Synthesis, decibels, frame_shape, hann, power
from streamtse.model.startse.config import ModelConfig

DELAY_SAMPLES = MEL_HOP


class SeanetCodec(nn.Module):
    """The paper's generative codec, with historical context and the level restored."""

    fade_in: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.encoder = SeanetEncoder(config.codec_width, config.dimension)
        self.decoder: nn.Module = SeanetDecoder(config.codec_width, config.dimension)
        self.register_buffer("fade_in", hann()[:DELAY_SAMPLES].float(), persistent=False)

    @staticmethod
    def latent_positions(chunking: Chunking) -> slice:
        """Where in the ARLM's block the latents are read: at the tokens."""
        return slice(-chunking.codec_frames, None)

    def forward(
        self, latents: Tensor, mixture: Tensor, last_loudness: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Decode [history, chunk] latents. Return the piece, and its chunk's RMS [slots, 1]."""
        samples = mixture.shape[1] - DELAY_SAMPLES
        window = self.decoder(latents)
        window = window - window.mean(1, keepdim=True)
        if window.shape[1] > samples:
            piece, again = window[:, -mixture.shape[1] :], window[:, -2 * samples : -samples]
        else:
            # With nothing decoded before the border, a mirror image keeps the fade continuous.
            piece, again = F.pad(window[:, None], (DELAY_SAMPLES, 0), "reflect")[:, 0], None
        piece = limit(piece * matching_gain(piece, mixture, again, last_loudness), mixture)
        loudness = piece[:, DELAY_SAMPLES:].square().mean(1, keepdim=True).sqrt()
        head, body, tail = piece.split([DELAY_SAMPLES, samples - DELAY_SAMPLES, DELAY_SAMPLES], 1)
        return torch.cat([head * self.fade_in, body, tail * (1 - self.fade_in)], 1), loudness


class EnvelopeCodec(nn.Module):
    """The starter's codec: tokens are a spectral envelope, and decoding filters the mixture."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.dimension = config.dimension
        self.from_latents = nn.Linear(config.dimension, config.codec_width)
        self.from_spectrum = nn.Linear(BINS, config.codec_width)
        self.to_filter = nn.Linear(config.codec_width, BINS)
        self.spectrum_weight = nn.Parameter(torch.zeros(BINS))
        width = config.refiner_width
        self.refiner = Refiner(width, config.dimension) if width else None
        self.synthesis = Synthesis()

    @staticmethod
    def latent_positions(chunking: Chunking) -> slice:
        """Where in the ARLM's block the latents are read: at the frames that they filter."""
        return slice(0, chunking.mel_frames)

    def envelope(self, features: Tensor) -> Tensor:
        """Log-mel features at the codec's frame rate and width: what the tokens quantise."""
        frames = features.shape[1] * MEL_HOP // CODEC_HOP
        return F.adaptive_avg_pool2d(features, (frames, self.dimension))

    def filter_logits(self, latents: Tensor, spectrum: Tensor) -> Tensor:
        shape = frame_shape(decibels(power(spectrum)))
        hidden = F.silu(self.from_latents(latents) + self.from_spectrum(shape))
        return self.to_filter(hidden) + self.spectrum_weight * shape

    def synthesise(self, latents: Tensor, spectrum: Tensor, logits: Tensor, frames: int) -> Tensor:
        """Filter the mixture, which is in chunks of so many frames."""
        if self.refiner:
            chunks = (x.reshape(-1, frames, x.shape[2]) for x in (latents, spectrum, logits))
            filtered = self.refiner(*chunks).view_as(spectrum)
        else:
            gain = logits.sigmoid()
            filtered = spectrum * torch.cat([gain, gain], 2)
        return self.synthesis(filtered)

    def forward(self, latents: Tensor, spectrum: Tensor, frames: int) -> Tensor:
        return self.synthesise(latents, spectrum, self.filter_logits(latents, spectrum), frames)
