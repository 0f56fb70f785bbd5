"""Giving a level back to SEANet's output, which is equally loud in speech and in pauses."""

import torch
from torch import Tensor

from streamtse.chunking import MEL_HOP

TINY = 1e-12


def _envelope(samples: Tensor) -> Tensor:
    return samples.unflatten(1, (-1, MEL_HOP)).square().mean(2).sqrt()


def matching_gain(
    piece: Tensor, mixture: Tensor, again: Tensor | None, last_loudness: Tensor
) -> Tensor:
    """The gain [slots, 1] that fits a decoded piece to the mixture and to the chunk before.

    `again` is this call's decoding of the previous chunk, which was emitted at `last_loudness`.
    It is a least-squares fit to both, so a pause in either has little say.
    """
    ours = _envelope(piece)
    overlap = (ours * _envelope(mixture)).mean(1, keepdim=True)
    energy = ours.square().mean(1, keepdim=True)
    if again is not None:
        energy_again = again.square().mean(1, keepdim=True)
        overlap = overlap + energy_again.sqrt() * last_loudness
        energy = energy + energy_again
    return overlap / energy.clamp(min=TINY)


def limit(piece: Tensor, mixture: Tensor) -> Tensor:
    """Turn down each hop that is louder than the mixture's, with no step in the gain."""
    allowed = (_envelope(mixture) / _envelope(piece).clamp(min=TINY)).clamp(max=1.0)
    before = torch.cat([allowed[:, :1], allowed], 1)
    after = torch.cat([allowed, allowed[:, -1:]], 1)
    at_borders = torch.minimum(before, after)[:, :, None]
    ramp = torch.arange(MEL_HOP, device=piece.device) / MEL_HOP
    return piece * (at_borders[:, :-1] * (1 - ramp) + at_borders[:, 1:] * ramp).flatten(1)
