"""Giving a level back to SEANet's output, which is equally loud in speech and in pauses."""

import torch
from torch import Tensor

from streamtse.chunking import CODEC_HOP, MEL_HOP

TINY = 1e-12
SEGMENT_HOP = CODEC_HOP // 2  # a segment may end with any frame
# An overlap this far below its segment's power says as much about the gain as the mixture does.
QUIET_OVERLAP = 0.01


def _envelope(samples: Tensor, hop: int) -> Tensor:
    return samples.unflatten(1, (-1, hop)).square().mean(2).sqrt()


def matching_gain(
    piece: Tensor, mixture: Tensor, again: Tensor | None, last_loudness: Tensor, hop: int = MEL_HOP
) -> Tensor:
    """The gain [slots, 1] that fits a decoded piece to the mixture and to the chunk before.

    `again` is this call's decoding of the previous chunk, which was emitted at `last_loudness`.
    It is a least-squares fit to both, so a pause in either has little say.
    """
    ours = _envelope(piece, hop)
    overlap = (ours * _envelope(mixture, hop)).mean(1, keepdim=True)
    energy = ours.square().mean(1, keepdim=True)
    if again is not None:
        energy_again = again.square().mean(1, keepdim=True)
        overlap = overlap + energy_again.sqrt() * last_loudness
        energy = energy + energy_again
    return overlap / energy.clamp(min=TINY)


def limit(piece: Tensor, mixture: Tensor, hop: int = MEL_HOP) -> Tensor:
    """Turn down each hop that is louder than the mixture's, with no step in the gain."""
    allowed = (_envelope(mixture, hop) / _envelope(piece, hop).clamp(min=TINY)).clamp(max=1.0)
    before = torch.cat([allowed[:, :1], allowed], 1)
    after = torch.cat([allowed, allowed[:, -1:]], 1)
    at_borders = torch.minimum(before, after)[:, :, None]
    ramp = torch.arange(hop, device=piece.device) / hop
    return piece * (at_borders[:, :-1] * (1 - ramp) + at_borders[:, 1:] * ramp).flatten(1)


def levelled_segment(
    decoded: Tensor, mixture: Tensor, last_loudness: Tensor, overlap: int
) -> Tensor:
    """Fit an offline segment to the mixture, with no step from the segment before.

    That one had `last_loudness` over the first `overlap` samples; a negative value means that
    there was none. The gain matches it there, and then glides to this segment's own.
    """
    decoded = decoded - decoded.mean(1, keepdim=True)
    own = matching_gain(decoded, mixture, None, last_loudness, SEGMENT_HOP)
    time = torch.arange(decoded.shape[1], device=decoded.device) / overlap
    power = decoded.square()
    shared = torch.where(time < 1, power, 0.0).sum(1, keepdim=True) / overlap
    prior = QUIET_OVERLAP * power.mean(1, keepdim=True) + TINY
    joined = (shared.sqrt() * last_loudness + prior * own) / (shared + prior)
    joined = torch.where(last_loudness < 0, own, joined)
    return limit(decoded * (joined + (own - joined) * (time - 1).clamp(0, 1)), mixture, SEGMENT_HOP)


def levelled_whole(decoded: Tensor, mixture: Tensor, overlap: int) -> Tensor:
    """Fit a recording that is a single segment to the mixture."""
    return levelled_segment(decoded, mixture, -torch.ones_like(decoded[:, :1]), overlap)
