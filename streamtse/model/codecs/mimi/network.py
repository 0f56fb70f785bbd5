"""Mimi's encoder and decoder, between 24 kHz samples and one frame of latents for each 80 ms.

A frame's latents are the inputs of Mimi's two quantisers, side by side: the semantic one, and then
the acoustic one. The decoder takes them quantised or not, as Mimi was trained both ways.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from streamtse.model.cache.ring import Tensors
from streamtse.model.codecs.mimi.convolutions import Convolutions, decoder_layers, encoder_layers
from streamtse.model.codecs.mimi.past import Past, Shapes
from streamtse.model.codecs.mimi.transformer import Transformer
from streamtse.model.layers.codebooks import Codebooks
from streamtse.model.layers.features import full_precision
from streamtse.model.layers.stack import StackConfig

MIMI_RATE, MIMI_HOP = 24_000, 1_920
POSITIONS_PER_FRAME = 2  # the transformers run at twice the latents' rate
BOOKS = 2  # of Mimi's 32 codebooks, those that are kept: the semantic one and the first acoustic


@dataclass(frozen=True)
class MimiSizes:
    """The sizes of a Mimi. Its latents are as wide as its transformers."""

    transformer: StackConfig
    window: int
    channels: int  # of the convolutions that run at the sample rate
    codebook_size: int


RELEASED = MimiSizes(StackConfig(512, 8, 2048, 8), window=250, channels=64, codebook_size=2048)
# By the name that a config gives as its codec. The tiny one has random weights, and is for tests.
SIZES = {"mimi": RELEASED, "mimi-tiny": MimiSizes(StackConfig(16, 2, 32, 1), 10, 2, 32)}


class Half(nn.Module):
    """What the encoder and the decoder both have. `name` begins the names of their state."""

    def __init__(self, name: str, sizes: MimiSizes, convolutions: Convolutions) -> None:
        super().__init__()
        self.name, self.width = name, sizes.transformer.width
        self.convolutions = convolutions
        self.transformer = Transformer(f"{name}.transformer", sizes.transformer, sizes.window)

    def state_shapes(self) -> Shapes:
        """The name and shape of each part of one stream's state, apart from its caches."""
        return self.convolutions.state_shapes() | self.transformer.state_shapes()

    def caches(self, slots: int, frames: int) -> Tensors:
        """Return the state that is updated in place, for chunks of `frames`, as meta tensors."""
        positions = frames * POSITIONS_PER_FRAME
        return self.convolutions.caches(slots) | self.transformer.caches(slots, positions)


class Encoder(Half):
    """Convolutions, a transformer, and a last halving of the rate."""

    def __init__(self, sizes: MimiSizes, name: str = "mimi_encoder") -> None:
        width = sizes.transformer.width
        layers = encoder_layers(sizes.channels, width)
        super().__init__(name, sizes, Convolutions(f"{name}.convolutions", layers))
        self.output = nn.Linear(2 * POSITIONS_PER_FRAME * width, width)

    def state_shapes(self) -> Shapes:
        return super().state_shapes() | {f"{self.name}.last": (1, POSITIONS_PER_FRAME * self.width)}

    def forward(self, samples: Tensor, past: Past) -> Tensor:
        """Encode [slots, frames * MIMI_HOP] as latents [slots, frames, width]."""
        x = self.transformer(self.convolutions(samples[:, :, None], past), past)
        # Mimi pads this one layer by repeating its first input.
        last = x[:, :1].repeat(1, 1, POSITIONS_PER_FRAME)
        x = x.reshape(x.shape[0], -1, POSITIONS_PER_FRAME * self.width)
        if past.streaming:
            begun = past.state[f"{self.transformer.name}.chunk"][:, None, None] > 0
            last = torch.where(begun, past.state[f"{self.name}.last"], last)
            past.updates[f"{self.name}.last"] = x[:, -1:]
        return self.output(torch.cat([torch.cat([last, x], 1)[:, :-1], x], 2)).float()


class Decoder(Half):
    """A doubling of the rate, a transformer, and convolutions."""

    def __init__(self, sizes: MimiSizes, name: str = "mimi_decoder") -> None:
        width = sizes.transformer.width
        layers = decoder_layers(sizes.channels, width)
        super().__init__(name, sizes, Convolutions(f"{name}.convolutions", layers))
        self.input = nn.Linear(width, width)
        # The weights of the current frame and of the previous one, for each position and channel.
        self.upsample = nn.Parameter(torch.randn(2, POSITIONS_PER_FRAME, width))

    def state_shapes(self) -> Shapes:
        return super().state_shapes() | {f"{self.name}.last": (self.width, 1)}

    def forward(self, latents: Tensor, past: Past) -> Tensor:
        """Decode latents [slots, frames, width] to samples [slots, frames * MIMI_HOP]."""
        x = past.prepend(f"{self.name}.last", self.input(latents).float().mT, 1).mT[:, :, None]
        x = (x[:, 1:] * self.upsample[0] + x[:, :-1] * self.upsample[1]).flatten(1, 2)
        x = self.transformer(x, past)
        with full_precision(x):  # BF16's rounding would be only 20 dB below the speech
            return self.convolutions(x, past)[:, :, 0]


class Mimi(nn.Module):
    """Both halves, and the first codebooks. Each book's entries are zero in the other's half."""

    def __init__(self, sizes: MimiSizes) -> None:
        super().__init__()
        self.encoder, self.decoder = Encoder(sizes), Decoder(sizes)
        self.codebooks = Codebooks(BOOKS, sizes.codebook_size, sizes.transformer.width)
        for book, entries in enumerate(self.codebooks.entries):
            entries.chunk(BOOKS, 1)[1 - book].zero_()
