"""Restores the level of SEANet's output, which is equally loud in speech and in pauses."""

import torch
from torch import Tensor

from streamtse.chunking import CODEC_HOP, MEL_HOP

TINY = 1e-12
SEGMENT_HOP = CODEC_HOP // 2  # a segment may end with any frame
# If the overlap has this share of its segment's power, the previous segment and the mixture have
# equal weight in setting the gain. A quieter overlap has less.
QUIET_OVERLAP = 0.01


def _envelope(samples: Tensor, hop: int) -> Tensor:
    """Return the RMS [slots, hops] of each hop of [slots, samples]."""
    return samples.unflatten(1, (-1, hop)).square().mean(2).sqrt()


def matching_gain(
    decoded: Tensor,
    mixture: Tensor,
    previous: Tensor | None,
    last_loudness: Tensor,
    hop: int = MEL_HOP,
) -> Tensor:
    """Return the gain [slots, 1] that fits `decoded` [slots, samples] to the mixture's envelope.

    `previous` [slots, samples], if given, is the previous chunk as the same call decoded it again.
    That chunk was emitted with the RMS `last_loudness` [slots, 1]. The gain is a least-squares fit
    to both that and the mixture, so a pause in either has little weight.
    """
    envelope = _envelope(decoded, hop)
    correlation = (envelope * _envelope(mixture, hop)).mean(1, keepdim=True)
    energy = envelope.square().mean(1, keepdim=True)
    if previous is not None:
        previous_energy = previous.square().mean(1, keepdim=True)
        correlation = correlation + previous_energy.sqrt() * last_loudness
        energy = energy + previous_energy
    return correlation / energy.clamp(min=TINY)


def limit(decoded: Tensor, mixture: Tensor, hop: int = MEL_HOP) -> Tensor:
    """Turn down each hop of `decoded` [slots, samples] that is louder than the mixture's.

    The gain is interpolated within each hop, so that it never jumps.
    """
    allowed = (_envelope(mixture, hop) / _envelope(decoded, hop).clamp(min=TINY)).clamp(max=1.0)
    before = torch.cat([allowed[:, :1], allowed], 1)
    after = torch.cat([allowed, allowed[:, -1:]], 1)
    at_borders = torch.minimum(before, after)[:, :, None]
    ramp = torch.arange(hop, device=decoded.device) / hop
    return decoded * (at_borders[:, :-1] * (1 - ramp) + at_borders[:, 1:] * ramp).flatten(1)


def levelled_segment(
    decoded: Tensor, mixture: Tensor, last_loudness: Tensor, overlap: int
) -> Tensor:
    """Fit a segment's level [slots, samples] to the mixture, continuing from the previous segment.

    `last_loudness` [slots, 1] is the previous segment's RMS over the `overlap` samples that the two
    share, or is negative if there was none. The gain matches that RMS over the overlap, and then
    ramps to the gain that fits this segment to the mixture.
    """
    decoded = decoded - decoded.mean(1, keepdim=True)
    own_gain = matching_gain(decoded, mixture, None, last_loudness, SEGMENT_HOP)
    time = torch.arange(decoded.shape[1], device=decoded.device) / overlap
    power = decoded.square()
    overlap_power = torch.where(time < 1, power, 0.0).sum(1, keepdim=True) / overlap
    prior = QUIET_OVERLAP * power.mean(1, keepdim=True) + TINY
    start_gain = (overlap_power.sqrt() * last_loudness + prior * own_gain) / (overlap_power + prior)
    start_gain = torch.where(last_loudness < 0, own_gain, start_gain)
    return limit(
        decoded * (start_gain + (own_gain - start_gain) * (time - 1).clamp(0, 1)),
        mixture,
        SEGMENT_HOP,
    )


def levelled_whole(decoded: Tensor, mixture: Tensor, overlap: int) -> Tensor:
    """Fit the level of a recording [slots, samples] that is a single segment to the mixture."""
    return levelled_segment(decoded, mixture, -torch.ones_like(decoded[:, :1]), overlap)
