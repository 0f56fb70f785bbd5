"""Triton kernels for SEANet's decoder. Signals are [slots, time, channels].

A GroupNorm needs the whole of its signal. So each convolution stores its plain output, with the sum
and the sum of squares of each tile in `sums` [slots, parts, 2], and the next applies the norm and
the ELU as it reads.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from streamtse.kernels.triton.common import activated, begin, prefetch, wait
from streamtse.kernels.triton.linear import tile_product


@triton.jit
def mean_and_scale(
    sums: tensor, slot: tensor, parts: tensor, values: tensor, EPS: constexpr
) -> tuple[tensor, tensor]:
    """Return the mean of a slot's signal of so many `values`, and 1 over its deviation."""
    plain, squares = tl.zeros((512,), tl.float32), tl.zeros((512,), tl.float32)
    for first in range(0, parts, 512):
        part = first + tl.arange(0, 512)
        plain += tl.load(sums + (slot * parts + part) * 2, part < parts, 0.0)
        squares += tl.load(sums + (slot * parts + part) * 2 + 1, part < parts, 0.0)
    mean = tl.sum(plain, 0) / values
    return mean, tl.rsqrt(tl.maximum(tl.sum(squares, 0) / values - mean * mean, 0.0) + EPS)


@triton.jit
def convolve(
    a: tensor,
    a_sums: tensor,
    a_gain: tensor,
    a_shift: tensor,
    b: tensor,
    b_sums: tensor,
    b_gain: tensor,
    b_shift: tensor,
    weight: tensor,
    bias: tensor,
    out: tensor,
    sums: tensor,
    a_parts: tensor,
    b_parts: tensor,
    a_stored: tensor,
    a_first: tensor,
    length: tensor,
    total: tensor,
    CHANNELS: constexpr,
    OUTPUTS: constexpr,
    TAPS: constexpr,
    REFLECT: constexpr,
    ACTIVATION: constexpr,
    EPS: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Compute a tile of `out` [slots, total, OUTPUTS], with `weight` [OUTPUTS, TAPS, CHANNELS].

    The input is the activated sum of `a` and, if given, `b`, each normalised if it has sums. Of the
    `a_stored` time steps of `a`, the input is `length`, from `a_first` on. It is padded by
    reflection, as `seanet.reflect` does, or else with zeros.
    """
    begin(OVERLAP)
    INPUTS: constexpr = TAPS * CHANNELS
    STEPS: constexpr = (CHANNELS + DEPTH - 1) // DEPTH
    row, slot = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(2)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    if tl.program_id(0) + slot == 0:
        first_weight = tl.program_id(1) * COLUMNS * INPUTS
        prefetch(weight, first_weight, COLUMNS * INPUTS, OUTPUTS * INPUTS, OVERLAP)
    biases = tl.load(bias + column[None, :], column[None, :] < OUTPUTS, 0.0)
    wait(OVERLAP)
    a += (slot.to(tl.int64) * a_stored + a_first) * CHANNELS
    if a_sums is not None:
        a_mean, a_scale = mean_and_scale(a_sums, slot, a_parts, a_stored * CHANNELS, EPS)
    if b is not None:
        b += slot.to(tl.int64) * length * CHANNELS
    if b_sums is not None:
        b_mean, b_scale = mean_and_scale(b_sums, slot, b_parts, length * CHANNELS, EPS)
    mirror = tl.maximum(length - 1, TAPS // 2)
    y = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(TAPS * STEPS):
        tap, channel = step // STEPS, step % STEPS * DEPTH + tl.arange(0, DEPTH)[None, :]
        time, channels = row + tap - TAPS // 2, channel < CHANNELS
        if REFLECT:
            time = mirror - tl.abs(mirror - tl.abs(time))
        in_range = (time >= 0) & (time < length) & channels
        x = tl.load(a + time * CHANNELS + channel, in_range, 0.0).to(tl.float32)
        if a_sums is not None:
            x = (x - a_mean) * (a_scale * tl.load(a_gain + channel, channels, 0.0))
            x += tl.load(a_shift + channel, channels, 0.0)
        if b is not None:
            other = tl.load(b + time * CHANNELS + channel, in_range, 0.0).to(tl.float32)
            if b_sums is not None:
                other = (other - b_mean) * (b_scale * tl.load(b_gain + channel, channels, 0.0))
                other += tl.load(b_shift + channel, channels, 0.0)
            x += other
        x = tl.where(in_range, activated(x, ACTIVATION), 0.0)
        addresses = weight + column[:, None] * INPUTS + tap * CHANNELS + channel
        matrix = tl.load(addresses, (column[:, None] < OUTPUTS) & channels, 0.0)
        y = tl.dot(x.to(tl.float16), tl.trans(matrix), y)
    stored = (row < total) & (column[None, :] < OUTPUTS)
    y = tl.where(stored, y + biases, 0.0)
    tl.store(out + (slot.to(tl.int64) * total + row) * OUTPUTS + column[None, :], y, stored)
    part = (slot * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
    tl.store(sums + 2 * part, tl.sum(tl.sum(y, 1), 0))
    tl.store(sums + 2 * part + 1, tl.sum(tl.sum(y * y, 1), 0))


@triton.jit
def normalise(
    x: tensor,
    sums: tensor,
    gain: tensor,
    shift: tensor,
    out: tensor,
    parts: tensor,
    length: tensor,
    EPS: constexpr,
    ROWS: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Apply the last GroupNorm to ROWS samples of `x` [slots, length]."""
    begin(OVERLAP)
    time, slot = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    wait(OVERLAP)
    y = tl.load(x + slot * length + time, time < length, 0.0)
    mean, scale = mean_and_scale(sums, slot, parts, length, EPS)
    y = (y - mean) * scale * tl.load(gain) + tl.load(shift)
    tl.store(out + slot * length + time, y, time < length)


@triton.jit
def lstm_step(
    gates: tensor,
    weight: tensor,
    hidden: tensor,
    cell: tensor,
    time: tensor,
    length: tensor,
    slots: tensor,
    WIDTH: constexpr,
    WIDTH_SPAN: constexpr,
    ROWS: constexpr,
    UNITS: constexpr,
    DEPTH: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Advance UNITS units of an LSTM layer to `time`, in ROWS slots.

    `gates` [slots, length, WIDTH, 4] is the input's share of each gate, and `weight` [WIDTH, 4,
    WIDTH] the recurrent weights. It writes `hidden` [slots, length, WIDTH] and `cell` [slots,
    WIDTH].
    """
    begin(OVERLAP)
    column = tl.program_id(0) * 4 * UNITS + tl.arange(0, 4 * UNITS)
    slot = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    unit = tl.program_id(0) * UNITS + tl.arange(0, UNITS)[None, :]
    row, units = slot * length + time, (slot < slots) & (unit < WIDTH)
    previous, has_previous = hidden + (row - 1) * WIDTH, slot < slots * tl.minimum(time, 1)
    if ROWS == 1:
        index = tl.arange(0, WIDTH_SPAN)[None, :]
        in_range = (column[:, None] < 4 * WIDTH) & (index < WIDTH)
        matrix = tl.load(weight + column[:, None] * WIDTH + index, in_range, 0.0)
    wait(OVERLAP)
    columns = (slot < slots) & (column[None, :] < 4 * WIDTH)
    x = tl.load(gates + row * 4 * WIDTH + column[None, :], columns, 0.0)
    state = tl.load(cell + slot * WIDTH + unit, units & has_previous, 0.0)
    if ROWS == 1:
        vector = tl.load(previous + index, has_previous & (index < WIDTH), 0.0)
        y = tl.sum(matrix.to(tl.float32) * vector.to(tl.float32), 1)[None, :]
    else:
        y = tile_product(
            previous, has_previous, None, None, weight, column, WIDTH, 4 * WIDTH, DEPTH, 0.0
        )
    y = tl.reshape(y + x.to(tl.float32), (ROWS, UNITS, 4))
    gate = tl.arange(0, 4)[None, None, :]
    input_gate = tl.sigmoid(tl.sum(tl.where(gate == 0, y, 0.0), 2))
    forget_gate = tl.sigmoid(tl.sum(tl.where(gate == 1, y, 0.0), 2))
    candidate = 2 * tl.sigmoid(2 * tl.sum(tl.where(gate == 2, y, 0.0), 2)) - 1
    output_gate = tl.sigmoid(tl.sum(tl.where(gate == 3, y, 0.0), 2))
    state = forget_gate * state + input_gate * candidate
    tl.debug_barrier()  # several warps may hold one cell, and all must read before one writes
    tl.store(cell + slot * WIDTH + unit, state, units)
    tl.store(hidden + row * WIDTH + unit, output_gate * (2 * tl.sigmoid(2 * state) - 1), units)
