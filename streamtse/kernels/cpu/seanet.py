"""The kernel for `model.codecs.seanet.SeanetDecoder`. Signals are stored as [time, channels].

In that layout, a convolution is one matrix product whose input rows overlap in memory. Its output
is stored before the GroupNorm. The next convolution applies the norm, and the ELU, to each block as
it reads it, so that each signal is written only once.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32

from streamtse.kernels.cpu import TILE
from streamtse.kernels.cpu.arithmetic import (
    Matrix,
    exp,
    matrix_at,
    product,
    quantise,
    sigmoid,
    tiles_for,
)
from streamtse.kernels.cpu.primitives import Pointer, at, inner, kernel, view
from streamtse.kernels.cpu.thread_pool import Worker, claim_task, join, task_index, wait
from streamtse.runtime.backends.base import Array

EPSILON = 1e-5
BLOCK_FLOATS = 16_384  # the input to one task, unless that would be fewer than MIN_ROWS rows
MIN_ROWS = 60
# A norm's gains and shifts are repeated to fill up to this many floats, so that loops are long
# enough to vectorise even when a signal has few channels.
PERIOD = 1_024
GATES = 4


class Convolution(NamedTuple):
    """One convolution and its GroupNorm. The fields are keys in the manifest."""

    matrix: int  # this and `norm` are byte offsets in fused.bin
    norm: int
    channels: int  # of its input
    outputs: int
    taps: int  # the kernel size; a transposed convolution has two taps, and pads with zeros
    stride: int  # of a transposed convolution; 0 otherwise
    group: int  # positions in one row of the product, chosen so that its outputs fill tiles


class Signal(NamedTuple):
    """A signal [length, channels] whose norm is yet to be applied, as `data * gain + shift`.

    `affine` holds `_period(channels)` gains, and then as many shifts.
    """

    data: Pointer
    affine: Pointer
    length: int


class Context(NamedTuple):
    """What one worker needs throughout a call of the kernel."""

    worker: Worker
    memory: Pointer  # fused.bin
    table: Pointer  # [convolutions, the fields of a Convolution]
    sums: Pointer  # GroupNorm's partial sums, [blocks, 2]
    private: Pointer  # this worker's scratch


@inner
def _period(channels: int) -> int:
    return channels * max(PERIOD // channels, 1)


@inner
def _block_rows(c: Convolution) -> int:
    return max(BLOCK_FLOATS // (c.channels * c.group), MIN_ROWS)


def scratch_sizes(table: list[Convolution], frames: int) -> tuple[int, int]:
    """Return the floats in each of the five shared buffers, and in each worker's scratch."""
    longest, length = GATES * frames * tiles_for(table[0].outputs) * TILE, frames
    for c in table:
        longest = max(longest, (length + c.group) * c.outputs * max(c.stride, 1))
        length *= max(c.stride, 1)
    private = max(
        2 * (_block_rows(c) * c.group + c.taps) * c.channels + _block_rows(c) for c in table
    )
    size = tiles_for(longest + 2 * max(PERIOD, table[0].outputs)) * TILE
    return size, private + (GATES + 2) * TILE


@inner
def _read(
    a: Signal, b: Signal, elu: bool, channels: int, first: int, count: int, out: Pointer
) -> None:
    """Write `count` normalised positions of `a`, from `first` on, to `out` [count, channels].

    `b` is added unless its length is 0, and then the ELU is applied if `elu`.
    """
    period, total = _period(channels), count * channels
    for start in range(0, total, period):
        size, y = min(period, total - start), at(out, start)
        x = at(a.data, first * channels + start)
        for j in range(size):
            y[j] = x[j] * a.affine[j] + a.affine[period + j]
        x = at(b.data, first * channels + start)
        if b.length:
            for j in range(size):
                y[j] += x[j] * b.affine[j] + b.affine[period + j]
        if elu:
            for j in range(size):
                y[j] = exp(y[j]) - float32(1) if y[j] < 0 else y[j]


@inner
def _padded(
    a: Signal, b: Signal, elu: bool, c: Convolution, first: int, end: int, out: Pointer
) -> None:
    """Like `_read`, for positions `first` to `end`, which may lie outside the signal.

    The padding is that of `model.codecs.seanet.reflect`, or zeros for a transposed convolution.
    """
    mirror, position = max(a.length - 1, c.taps // 2), first
    while position < end:
        source = abs(position) if position <= mirror else 2 * mirror - position
        count = min(end, a.length) - position if 0 <= position < a.length else 1
        y = at(out, (position - first) * c.channels)
        if 0 <= source < a.length and (source == position or not c.stride):
            _read(a, b, elu, c.channels, source, count, y)
        else:
            for j in range(c.channels):
                y[j] = 0
        position += count


@inner
def _product(
    r: Context, c: Convolution, matrix: Matrix, a: Signal, b: Signal, elu: bool, out: Pointer
) -> None:
    """Convolve the input that `_read` makes from `a` and `b`, writing to `out` with no norm."""
    length = a.length + 1 if c.stride else a.length  # a transposed convolution has one more
    rows = (length + c.group - 1) // c.group
    blocks, tiles = (rows + _block_rows(c) - 1) // _block_rows(c), tiles_for(matrix.outputs)
    parts = 1 if blocks >= 4 * r.worker.threads else min(tiles, r.worker.threads)
    while claim_task(r.worker, blocks * parts):
        task = task_index(r.worker)
        block, part = task // parts, task % parts
        row, end = rows * block // blocks, rows * (block + 1) // blocks
        first, positions = row * c.group - c.taps // 2, (end - row) * c.group + c.taps - 1
        _padded(a, b, elu, c, first, first + positions, r.private)
        scales = at(r.private, positions * c.channels)
        quantised = view(at(scales, tiles_for(end - row) * TILE), np.int16)
        scale = quantise(r.private, positions * c.channels, matrix.limit, quantised)
        for i in range(end - row):
            scales[i] = scale
        left, right = tiles * part // parts, tiles * (part + 1) // parts
        product(
            quantised,
            c.group * c.channels,
            scales,
            end - row,
            matrix,
            left,
            right,
            at(out, (row * tiles + left) * TILE),
            tiles * TILE,
        )


@inner
def _convolve(r: Context, index: int, a: Signal, b: Signal, elu: bool, buffer: Pointer) -> Signal:
    """Run convolution `index` of the table into `buffer`, and find its norm's gains and shifts."""
    t = at(r.table, 7 * index)
    c = Convolution(t[0], t[1], t[2], t[3], t[4], t[5], t[6])
    period, stride = _period(c.outputs), max(c.stride, 1)
    data, total = at(buffer, 2 * period), (a.length * stride + c.stride) * c.outputs
    _product(r, c, matrix_at(r.memory, c.matrix), a, b, elu, data)
    blocks = (total + BLOCK_FLOATS - 1) // BLOCK_FLOATS
    tasks = min(blocks, r.worker.threads)
    while claim_task(r.worker, tasks):
        task = task_index(r.worker)
        for block in range(blocks * task // tasks, blocks * (task + 1) // tasks):
            # Subtracting the first value keeps the variance accurate when the mean is large.
            x, mean, power = at(data, block * BLOCK_FLOATS), float32(0), float32(0)
            for j in range(min(BLOCK_FLOATS, total - block * BLOCK_FLOATS)):
                mean += x[j] - data[0]
                power += (x[j] - data[0]) * (x[j] - data[0])
            r.sums[2 * block], r.sums[2 * block + 1] = mean, power
    while claim_task(r.worker, 1):
        offset_mean, mean_square, norm = 0.0, 0.0, view(at(r.memory, c.norm), float32)
        for block in range(blocks):
            offset_mean += r.sums[2 * block] / total
            mean_square += r.sums[2 * block + 1] / total
        scale = 1 / np.sqrt(abs(mean_square - offset_mean * offset_mean) + EPSILON)
        for start in range(0, period, c.outputs):
            for j in range(c.outputs):
                gain = norm[j] * scale
                buffer[start + j] = gain
                buffer[period + start + j] = norm[c.outputs + j] - (offset_mean + data[0]) * gain
    return Signal(at(data, (c.stride - c.stride // 2) * c.outputs), buffer, a.length * stride)


@inner
def _identity_signal(r: Context, buffer: Pointer, channels: int, length: int) -> Signal:
    """Return a signal in `buffer` that needs no norm: its gains are 1 and its shifts 0."""
    period = _period(channels)
    while claim_task(r.worker, 1):
        for j in range(period):
            buffer[j], buffer[period + j] = 1, 0
    return Signal(at(buffer, 2 * period), buffer, length)


@inner
def _lstm(r: Context, offsets: Pointer, x: Signal, buffer: Pointer, gates: Pointer) -> Signal:
    """Run one LSTM layer on `x`, into `buffer`. `offsets` locates its two matrices.

    The matrices' outputs come in groups of four tiles: the four gates of TILE units.
    """
    from_input, recurrent = matrix_at(r.memory, offsets[0]), matrix_at(r.memory, offsets[1])
    width, groups = recurrent.inputs, tiles_for(recurrent.inputs)
    y, no_signal = _identity_signal(r, buffer, width, x.length), Signal(x.data, x.affine, 0)
    _product(r, Convolution(0, 0, width, 0, 1, 0, 1), from_input, x, no_signal, False, gates)
    cell_states, tasks = at(y.data, x.length * width), min(groups, r.worker.threads)
    added, scale = r.private, at(r.private, GATES * TILE)
    quantised = view(at(scale, TILE), np.int16)
    for time in range(x.length):
        while claim_task(r.worker, tasks):
            task = task_index(r.worker)
            if time:
                scale[0] = quantise(
                    at(y.data, (time - 1) * width), width, recurrent.limit, quantised
                )
            for group in range(groups * task // tasks, groups * (task + 1) // tasks):
                g = at(gates, (time * groups + group) * GATES * TILE)
                if time:
                    tile = GATES * group
                    product(quantised, 0, scale, 1, recurrent, tile, tile + GATES, added, 0)
                    for j in range(GATES * TILE):
                        g[j] += added[j]
                for j in range(GATES * TILE):
                    # tanh(x) = 2 sigmoid(2x) - 1, and the cell gate's weights are already doubled.
                    added[j] = sigmoid(g[j])
                cell, out = at(cell_states, group * TILE), at(y.data, time * width + group * TILE)
                for j in range(TILE):
                    new = added[j] * (float32(2) * added[2 * TILE + j] - float32(1))
                    cell[j] = new + added[TILE + j] * cell[j] if time else new
                for j in range(min(TILE, width - group * TILE)):
                    squashed = float32(2) * sigmoid(float32(2) * cell[j]) - float32(1)
                    out[j] = added[3 * TILE + j] * squashed
    return y


@kernel
def run_seanet(
    counters: Array,
    index: int,
    scratch: Array,
    private: Array,
    memory: Array,
    table: Array,
    lstm: Array,
    size: int,
    latents: Array,
    samples: Array,
) -> None:
    """Decode `latents` [frames, dimension] into `samples` [samples].

    The first four arguments come from `KernelThreadPool.run`, and `size` from `scratch_sizes`.
    `table` lists the first convolution, four for each upsampling stage, and the last. `lstm` holds
    the offsets of each LSTM layer's input and recurrent matrices.
    """
    s = view(scratch, float32)
    first, second, third, fourth = s, at(s, size), at(s, 2 * size), at(s, 3 * size)
    worker = join(counters, index)
    r = Context(
        worker,
        view(memory, np.int8),
        view(table, np.int64),
        at(s, 4 * size),
        view(private, float32),
    )
    x = _identity_signal(r, second, latents.shape[1], len(latents))
    x, no_signal = Signal(view(latents, float32), x.affine, x.length), Signal(s, s, 0)
    y = x = _convolve(r, 0, x, no_signal, False, first)
    for layer in range(2):
        y = _lstm(r, at(view(lstm, np.int64), 2 * layer), y, second if layer else third, fourth)
    for row in range(1, len(table) - 1, 4):
        upsampled = _convolve(r, row, x, y, True, third)
        x = _convolve(r, row + 1, upsampled, no_signal, False, first)
        y = _convolve(r, row + 2, upsampled, no_signal, True, fourth)
        y = _convolve(r, row + 3, y, no_signal, True, second)
    x = _convolve(r, len(table) - 1, x, y, True, third)
    while claim_task(worker, 1):
        _read(x, no_signal, False, 1, 0, x.length, view(samples, float32))
    wait(worker)
