"""The paper's codec: FunCodec's SEANet, made to stream by decoding its history again."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.chunking import CODEC_HOP, MEL_HOP, SAMPLE_RATE, Chunking, Offline
from streamtse.errors import SettingError
from streamtse.model.codecs.base import Codec
from streamtse.model.codecs.level import limit, matching_gain
from streamtse.model.codecs.seanet import SeanetDecoder, SeanetEncoder
from streamtse.model.layers.features import after_silence, hann
from streamtse.specs import CodecSpec

if TYPE_CHECKING:
    from streamtse.model.startse.config import ModelConfig

CROSS_FADE = MEL_HOP


class FunCodec(Codec):
    """Each chunk is decoded after the one before it, levelled, and cross-faded with that one."""

    fade_in: Tensor

    def __init__(self, config: "ModelConfig") -> None:
        super().__init__()
        vocabulary = config.codebooks, config.codebook_size
        self.spec = CodecSpec("seanet", SAMPLE_RATE, CODEC_HOP, CROSS_FADE, *vocabulary)
        self.history, self.dimension = config.history, config.dimension
        # Padding in place of the missing history would change the decoder's GroupNorms.
        self.first_chunk_differs = config.history == "one"
        self.encoder = SeanetEncoder(config.codec_width, config.dimension)
        self.decoder: nn.Module = SeanetDecoder(config.codec_width, config.dimension)
        self.register_buffer("fade_in", hann()[:CROSS_FADE].float(), persistent=False)

    @classmethod
    def require_cacheable(cls, config: "ModelConfig") -> None:
        if config.history == "full":
            raise SettingError(
                "A codec with full history grows with the stream, so it runs only in PyTorch's "
                'whole-sequence forward. Set history to "one" or "none".'
            )

    def encode(self, samples: Tensor) -> Tensor:
        return self.encoder(samples)

    def decode(self, latents: Tensor, mixture: Tensor, chunking: Chunking | Offline) -> Tensor:
        if isinstance(chunking, Offline):
            return self.decoder(latents)
        mixture, frames = after_silence(mixture), self.frames(chunking)
        chunks = latents.shape[1] // frames
        history = {"none": 0, "one": 1, "full": chunks}[self.history]
        samples, loudness = torch.zeros_like(mixture), torch.zeros_like(mixture[:, :1])
        for chunk in range(chunks):
            span = slice(chunk * chunking.samples, (chunk + 1) * chunking.samples + CROSS_FADE)
            window = latents[:, max(chunk - history, 0) * frames : (chunk + 1) * frames]
            faded, loudness = self.level(self.decoder(window), mixture[:, span], loudness)
            samples[:, span] += faded
        return samples[:, CROSS_FADE:]

    def state_shapes(self, chunking: Chunking) -> dict[str, tuple[int, ...]]:
        return {"last_latents": (self.frames(chunking), self.dimension), "loudness": (1,)}

    def step(
        self, latents: Tensor, conditioning: Tensor, state: Mapping[str, Tensor], first: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        updates = {}
        if self.history == "one":
            updates["last_latents"] = latents
            latents = latents if first else torch.cat([state["last_latents"], latents], 1)
        faded, updates["loudness"] = self.level(
            self.decoder(latents), conditioning, state["loudness"]
        )
        return faded, updates

    def level(
        self, window: Tensor, mixture: Tensor, last_loudness: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Turn decoded [history, chunk] samples into ones that fade in and out, and their RMS."""
        samples = mixture.shape[1] - CROSS_FADE
        window = window - window.mean(1, keepdim=True)
        if window.shape[1] > samples:
            chunk, again = window[:, -mixture.shape[1] :], window[:, -2 * samples : -samples]
        else:
            # With nothing decoded before the border, a mirror image keeps the fade continuous.
            chunk, again = F.pad(window[:, None], (CROSS_FADE, 0), "reflect")[:, 0], None
        chunk = limit(chunk * matching_gain(chunk, mixture, again, last_loudness), mixture)
        loudness = chunk[:, CROSS_FADE:].square().mean(1, keepdim=True).sqrt()
        head, body, tail = chunk.split([CROSS_FADE, samples - CROSS_FADE, CROSS_FADE], 1)
        return torch.cat([head * self.fade_in, body, tail * (1 - self.fade_in)], 1), loudness
