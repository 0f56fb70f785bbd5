"""Mimi, fitted to a stream: at 16 kHz, and at any level.

Speech is brought to one level before the encoder, and back to the mixture's after the decoder. So
a model learns one level only, and its output follows its input. That gain looks one mel hop ahead,
and the two resamplers add to the delay.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.chunking import GRID_SAMPLES, MEL_HOP, SAMPLE_RATE, Chunking, Offline
from streamtse.errors import SettingError
from streamtse.model.cache.ring import Tensors
from streamtse.model.codecs.base import Codec
from streamtse.model.codecs.level import limit
from streamtse.model.codecs.mimi.network import BOOKS, MIMI_RATE, SIZES
from streamtse.model.codecs.mimi.past import Past, Shapes
from streamtse.model.codecs.mimi.resampler import RESAMPLER_DELAY, Resampler
from streamtse.model.codecs.mimi.weights import frozen_mimi
from streamtse.model.layers.codebooks import Codebooks
from streamtse.model.layers.features import after_silence, decibels, recent_peak
from streamtse.specs import CodecSpec

# Mimi hears the mixture's loudest recent hop at this RMS, but amplified by no more than this.
PEAK_RMS, MAX_BOOST_DB = 0.2, 30.0
ROUND_TRIP = 2 * RESAMPLER_DELAY
# A hop of the output may be this many times as loud as the mixture's. Mimi is not exact to a hop.
HEADROOM = 2.0


class MimiCodec(Codec):
    """Its latents are Mimi's, unquantised. Checkpoints leave its weights out."""

    pretrained = True

    def __init__(self, config: Any) -> None:
        super().__init__()
        sizes, delay = SIZES[config.codec], MEL_HOP + ROUND_TRIP
        self.spec = CodecSpec("mimi", MIMI_RATE, GRID_SAMPLES, delay, BOOKS, sizes.codebook_size)
        self.mimi = frozen_mimi(sizes)
        self.upsample = Resampler("mimi.upsample", SAMPLE_RATE, MIMI_RATE)
        self.downsample = Resampler("mimi.downsample", MIMI_RATE, SAMPLE_RATE)
        self.register_state_dict_post_hook(_leave_out_weights)
        self.register_load_state_dict_pre_hook(_keep_weights)

    def scales(self, mixture: Tensor, past: Past) -> Tensor:
        """The factor from Mimi's level to that of `mixture` [slots, samples], for each mel hop.

        The result is [slots, 1 + hops], and begins with the factor for the hop before these.
        """
        power = mixture.unflatten(1, (-1, MEL_HOP)).square().mean(2) / PEAK_RMS**2
        before = past.state["mimi.level"] if past.streaming else None
        levels = recent_peak(decibels(power) + MAX_BOOST_DB, before)
        return ((past.prepend("mimi.level", levels, 1) - MAX_BOOST_DB) * (math.log(10) / 20)).exp()

    def analyse(self, samples: Tensor, scales: Tensor, past: Past) -> Tensor:
        """Encode [slots, samples], which lag `scales` by a hop, as [slots, frames, width]."""
        return self.mimi.encoder(self.upsample(samples / _ramps(scales), past), past)

    def synthesise(self, latents: Tensor, scales: Tensor, past: Past) -> Tensor:
        """Decode [slots, frames, width] to [slots, samples], which lag by `spec.delay`."""
        samples = self.downsample(self.mimi.decoder(latents, past), past)
        return samples * past.prepend("mimi.scale", _ramps(scales), ROUND_TRIP)[:, :-ROUND_TRIP]

    def limited(self, samples: Tensor, mixture: Tensor, chunk: int) -> Tensor:
        """Hold decoded `samples` near the level of `mixture`, which has the hop before them too.

        Whatever the latents, silence then stays silent. Each `chunk` samples are limited alone.
        """
        allowed = HEADROOM * mixture[:, :-MEL_HOP]
        return limit(samples.reshape(-1, chunk), allowed.reshape(-1, chunk)).view_as(samples)

    def aligned(self, samples: Tensor, mixture: Tensor, chunking: Chunking | Offline) -> Tensor:
        """Limit a whole decoded signal as a stream would, and undo its delay."""
        assert isinstance(chunking, Chunking)
        samples = self.limited(samples, after_silence(mixture), chunking.samples)
        return F.pad(samples, (-self.spec.delay, self.spec.delay))

    def own_codebooks(self, codebooks: Codebooks) -> None:
        entries = self.mimi.codebooks.entries
        if codebooks.entries.shape != entries.shape:
            count, size, width = entries.shape
            raise SettingError(
                f"Mimi needs codebooks = {count}, codebook_size = {size} and dimension = {width}."
            )
        codebooks.entries.copy_(entries)

    def targets(
        self, target: Tensor, mixture: Tensor, codebooks: Codebooks
    ) -> tuple[Tensor, Tensor]:
        delayed = after_silence(target)[:, :-MEL_HOP]
        latents = self.analyse(delayed, self.scales(mixture, Past()), Past())
        return codebooks.quantise(latents), latents

    def decode(self, latents: Tensor, mixture: Tensor, chunking: Chunking | Offline) -> Tensor:
        samples = self.synthesise(latents, self.scales(mixture, Past()), Past())
        return self.aligned(samples, mixture, chunking)

    def step(
        self, latents: Tensor, conditioning: Tensor, state: Mapping[str, Tensor], first: bool
    ) -> tuple[Tensor, Tensors]:
        past = Past(state)
        samples = self.synthesise(latents, self.scales(conditioning[:, MEL_HOP:], past), past)
        samples = self.limited(samples, conditioning, samples.shape[1])
        return F.pad(samples, (0, self.spec.delay)), past.updates  # there is nothing to overlap

    def caches(self, slots: int, chunking: Chunking | Offline) -> Tensors:
        assert isinstance(chunking, Chunking)
        return self.mimi.decoder.caches(slots, self.frames(chunking))

    def encoder_shapes(self) -> Shapes:
        """The state that `analyse` needs for one stream, apart from its caches."""
        return self.mimi.encoder.state_shapes() | self.upsample.state_shapes()

    def state_shapes(self, chunking: Chunking) -> Shapes:
        own = {"mimi.level": (1,), "mimi.scale": (ROUND_TRIP,)}
        return own | self.mimi.decoder.state_shapes() | self.downsample.state_shapes()


def _ramps(values: Tensor) -> Tensor:
    """Join values [slots, 1 + hops] with straight lines, as [slots, samples]."""
    ramp = torch.arange(MEL_HOP, device=values.device) / MEL_HOP
    return (values[:, :-1, None] * (1 - ramp) + values[:, 1:, None] * ramp).flatten(1)


def _leave_out_weights(codec: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name in [name for name in state if name.startswith(prefix)]:
        del state[name]


def _keep_weights(codec: MimiCodec, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    state |= codec.mimi.state_dict(prefix=f"{prefix}mimi.")
