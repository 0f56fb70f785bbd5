"""Triton kernels for the level of the features and of the output, one thread block for each slot.

PyTorch takes some eighty tiny launches for these. TensorRT fuses them itself.
"""

import math

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from streamtse.kernels.triton.common import MASKED, begin, wait

TO_DECIBELS = tl.constexpr(10 / math.log(10))


@triton.jit
def relative_decibels(
    power: tensor,
    level: tensor,
    features: tensor,
    levels: tensor,
    FRAMES: constexpr,
    FRAMES_SPAN: constexpr,
    BANDS: constexpr,
    POWER_FLOOR: constexpr,
    LEVEL_FLOOR: constexpr,
    FALL: constexpr,
    RANGE: constexpr,
    CENTRE: constexpr,
    UNIT: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Finish `Features.forward`, from the mel bands' `power` [slots, FRAMES, BANDS]."""
    begin(OVERLAP)
    slot, frame = tl.program_id(0), tl.arange(0, FRAMES_SPAN)
    place = (slot * FRAMES + frame[:, None]) * BANDS + tl.arange(0, BANDS)[None, :]
    frames, age = frame < FRAMES, frame[:, None] - frame[None, :]
    wait(OVERLAP)
    db = tl.load(power + place, frames[:, None], 0.0)
    db = tl.log(tl.where(db < POWER_FLOOR, POWER_FLOOR, db)) * TO_DECIBELS
    fallen = tl.where(age >= 0, tl.max(db, 1)[None, :] - LEVEL_FLOOR - age * FALL, MASKED)
    peak = tl.maximum(tl.max(fallen, 1), tl.load(level + slot) - (frame + 1) * FALL)
    peak = tl.maximum(peak, 0.0)
    db -= peak[:, None] + LEVEL_FLOOR
    db = (tl.where(db < -RANGE, -RANGE, db) - CENTRE) / UNIT
    tl.store(features + place, db, frames[:, None])
    tl.store(levels + slot * FRAMES + frame, peak, frames)


@triton.jit
def level_chunk(
    window: tensor,
    mixture: tensor,
    last_loudness: tensor,
    fade_in: tensor,
    out: tensor,
    loudness: tensor,
    HISTORY: constexpr,
    HOPS: constexpr,
    HOPS_SPAN: constexpr,
    HOP: constexpr,
    TINY: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Do what `FunCodec.level` does, for a chunk of HOPS, after a HISTORY of 0 or 1 chunks."""
    begin(OVERLAP)
    SAMPLES: constexpr = HOPS * HOP
    slot, hop, within = tl.program_id(0), tl.arange(0, HOPS_SPAN), tl.arange(0, HOP)[None, :]
    index, hops = hop[:, None] * HOP + within, hop[:, None] <= HOPS
    window += slot * (1 + HISTORY) * SAMPLES
    fade = tl.load(fade_in + within)
    wait(OVERLAP)
    heard = tl.load(mixture + slot * (SAMPLES + HOP) + index, hops, 0.0)
    wanted = tl.sqrt(tl.sum(heard * heard, 1) / HOP)
    if HISTORY:
        chunk = tl.load(window + SAMPLES - HOP + index, hops, 0.0)
        again = tl.load(window + index, hop[:, None] < HOPS, 0.0)
        mean = tl.sum(tl.where(hop[:, None] > 0, chunk, 0.0) + again) / (2 * SAMPLES)
        again = tl.where(hop[:, None] < HOPS, again - mean, 0.0)
        energy = tl.sum(again * again) / SAMPLES
        correlation = tl.sqrt(energy) * tl.load(last_loudness + slot)
    else:
        chunk = tl.load(window + tl.abs(index - HOP), hops, 0.0)
        mean = tl.sum(tl.where(hop[:, None] > 0, chunk, 0.0)) / SAMPLES
        energy, correlation = 0.0, 0.0
    chunk = tl.where(hops, chunk - mean, 0.0)
    envelope = tl.sqrt(tl.sum(chunk * chunk, 1) / HOP)
    correlation += tl.sum(envelope * wanted) / (HOPS + 1)
    gain = correlation / tl.maximum(energy + tl.sum(envelope * envelope) / (HOPS + 1), TINY)
    allowed = tl.where(hop <= HOPS, wanted / tl.maximum(envelope * gain, TINY), 1.0)[None, :]
    ahead = hop[None, :] - hop[:, None]
    start = tl.minimum(tl.min(tl.where((ahead == -1) | (ahead == 0), allowed, 1.0), 1), 1.0)
    end = tl.minimum(tl.min(tl.where((ahead == 0) | (ahead == 1), allowed, 1.0), 1), 1.0)
    chunk *= gain * (start[:, None] + (end - start)[:, None] * (within / HOP))
    power = tl.sum(tl.where(hop[:, None] > 0, chunk * chunk, 0.0)) / SAMPLES
    tl.store(loudness + slot, tl.sqrt(power))
    chunk *= tl.where(hop[:, None] == 0, fade, tl.where(hop[:, None] == HOPS, 1 - fade, 1.0))
    tl.store(out + slot * (SAMPLES + HOP) + index, chunk, hops)
