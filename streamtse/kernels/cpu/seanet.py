"""The kernel for `model.seanet.SeanetDecoder`. Signals are [time, channels].

A convolution is one product, whose rows overlap. Its output is stored before its norm, which the
next convolution applies, with the ELU, to each block as it reads it.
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
from streamtse.kernels.cpu.thread_pool import Member, join, takes_task, task_of, wait
from streamtse.runtime.backends.base import Array

EPSILON = 1e-5
BLOCK_FLOATS = 16_384  # of input in a task, unless that would be too few rows
LEAST_ROWS = 60
PERIOD = 1_024  # gains repeat up to this many floats, so that narrow signals make long loops
GATES = 4


class Convolution(NamedTuple):
    """A row of the manifest's table."""

    matrix: int  # where these two are in the weights
    norm: int
    channels: int  # of its input
    outputs: int
    taps: int  # a transposed one has two, with zeros beyond the signal
    stride: int  # of a transposed one; 0 otherwise
    group: int  # places that one row of the product covers, so that its outputs fill tiles


class Signal(NamedTuple):
    """Its value is data * gain + shift. `affine` is `period` gains, and then as many shifts."""

    data: Pointer
    affine: Pointer
    length: int


class Run(NamedTuple):
    me: Member
    memory: Pointer
    table: Pointer
    sums: Pointer
    own: Pointer


@inner
def _period(channels: int) -> int:
    return channels * max(PERIOD // channels, 1)


@inner
def _block_rows(c: Convolution) -> int:
    return max(BLOCK_FLOATS // (c.channels * c.group), LEAST_ROWS)


def scratch_sizes(table: list[Convolution], frames: int) -> tuple[int, int]:
    """Floats in each of the kernel's five buffers, and that each thread has to itself."""
    longest, length = GATES * frames * tiles_for(table[0].outputs) * TILE, frames
    for c in table:
        longest = max(longest, (length + c.group) * c.outputs * max(c.stride, 1))
        length *= max(c.stride, 1)
    own = max(2 * (_block_rows(c) * c.group + c.taps) * c.channels + _block_rows(c) for c in table)
    size = tiles_for(longest + 2 * max(PERIOD, table[0].outputs)) * TILE
    return size, own + (GATES + 2) * TILE


@inner
def _read(
    a: Signal, b: Signal, elu: bool, channels: int, first: int, count: int, out: Pointer
) -> None:
    """So many places of `a`, plus `b` if that has a length."""
    period, total = _period(channels), count * channels
    for start in range(0, total, period):
        size, y = min(period, total - start), at(out, start)
        x = at(a.data, first * channels + start)
        for j in range(size):
            y[j] = x[j] * a.affine[j] + a.affine[period + j]
        x = at(b.data, first * channels + start)
        for j in range(size if b.length else 0):
            y[j] += x[j] * b.affine[j] + b.affine[period + j]
        for j in range(size * elu):
            y[j] = exp(y[j]) - float32(1) if y[j] < 0 else y[j]


@inner
def _padded(
    a: Signal, b: Signal, elu: bool, c: Convolution, first: int, end: int, out: Pointer
) -> None:
    """Positions from `first` to `end`, which may lie beyond the signal, as `model.seanet.reflect`."""
    mirror, place = max(a.length - 1, c.taps // 2), first
    while place < end:
        source = abs(place) if place <= mirror else 2 * mirror - place
        count = min(end, a.length) - place if 0 <= place < a.length else 1
        y = at(out, (place - first) * c.channels)
        if 0 <= source < a.length and (source == place or not c.stride):
            _read(a, b, elu, c.channels, source, count, y)
        else:
            for j in range(c.channels):
                y[j] = 0
        place += count


@inner
def _product(
    r: Run, c: Convolution, matrix: Matrix, a: Signal, b: Signal, elu: bool, out: Pointer
) -> None:
    rows = (a.length + (c.stride > 0) + c.group - 1) // c.group
    blocks, tiles = (rows + _block_rows(c) - 1) // _block_rows(c), tiles_for(matrix.outputs)
    parts = 1 if blocks >= 4 * r.me.threads else min(tiles, r.me.threads)
    while takes_task(r.me, blocks * parts):
        task = task_of(r.me)
        block, part = task // parts, task % parts
        row, end = rows * block // blocks, rows * (block + 1) // blocks
        first, places = row * c.group - c.taps // 2, (end - row) * c.group + c.taps - 1
        _padded(a, b, elu, c, first, first + places, r.own)
        scales = at(r.own, places * c.channels)
        whole = view(at(scales, tiles_for(end - row) * TILE), np.int16)
        scale = quantise(r.own, places * c.channels, matrix.limit, whole)
        for i in range(end - row):
            scales[i] = scale
        left, right = tiles * part // parts, tiles * (part + 1) // parts
        product(
            whole,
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
def _convolve(r: Run, index: int, a: Signal, b: Signal, elu: bool, buffer: Pointer) -> Signal:
    t = at(r.table, 7 * index)
    c = Convolution(t[0], t[1], t[2], t[3], t[4], t[5], t[6])
    period, stride = _period(c.outputs), max(c.stride, 1)
    data, total = at(buffer, 2 * period), (a.length * stride + c.stride) * c.outputs
    _product(r, c, matrix_at(r.memory, c.matrix), a, b, elu, data)
    blocks = (total + BLOCK_FLOATS - 1) // BLOCK_FLOATS
    tasks = min(blocks, r.me.threads)
    while takes_task(r.me, tasks):
        task = task_of(r.me)
        for block in range(blocks * task // tasks, blocks * (task + 1) // tasks):
            # Sums are taken about the first value, so that a large mean does not swamp the spread.
            x, mean, power = at(data, block * BLOCK_FLOATS), float32(0), float32(0)
            for j in range(min(BLOCK_FLOATS, total - block * BLOCK_FLOATS)):
                mean += x[j] - data[0]
                power += (x[j] - data[0]) * (x[j] - data[0])
            r.sums[2 * block], r.sums[2 * block + 1] = mean, power
    while takes_task(r.me, 1):
        centre, spread, norm = 0.0, 0.0, view(at(r.memory, c.norm), float32)
        for block in range(blocks):
            centre += r.sums[2 * block] / total
            spread += r.sums[2 * block + 1] / total
        scale = 1 / np.sqrt(abs(spread - centre * centre) + EPSILON)
        for start in range(0, period, c.outputs):
            for j in range(c.outputs):
                gain = norm[j] * scale
                buffer[start + j] = gain
                buffer[period + start + j] = norm[c.outputs + j] - (centre + data[0]) * gain
    return Signal(at(data, (c.stride - c.stride // 2) * c.outputs), buffer, a.length * stride)


@inner
def _as_it_is(r: Run, buffer: Pointer, channels: int, length: int) -> Signal:
    period = _period(channels)
    while takes_task(r.me, 1):
        for j in range(period):
            buffer[j], buffer[period + j] = 1, 0
    return Signal(at(buffer, 2 * period), buffer, length)


@inner
def _lstm(r: Run, offsets: Pointer, x: Signal, buffer: Pointer, gates: Pointer) -> Signal:
    """Both matrices' outputs are in runs of four tiles: the gates of TILE units."""
    from_input, recurrent = matrix_at(r.memory, offsets[0]), matrix_at(r.memory, offsets[1])
    width, groups = recurrent.inputs, tiles_for(recurrent.inputs)
    y, nothing = _as_it_is(r, buffer, width, x.length), Signal(x.data, x.affine, 0)
    _product(r, Convolution(0, 0, width, 0, 1, 0, 1), from_input, x, nothing, False, gates)
    cells, tasks = at(y.data, x.length * width), min(groups, r.me.threads)
    added, scale = r.own, at(r.own, GATES * TILE)
    whole = view(at(scale, TILE), np.int16)
    for time in range(x.length):
        while takes_task(r.me, tasks):
            task = task_of(r.me)
            if time:
                scale[0] = quantise(at(y.data, (time - 1) * width), width, recurrent.limit, whole)
            for group in range(groups * task // tasks, groups * (task + 1) // tasks):
                g = at(gates, (time * groups + group) * GATES * TILE)
                if time:
                    tile = GATES * group
                    product(whole, 0, scale, 1, recurrent, tile, tile + GATES, added, 0)
                    for j in range(GATES * TILE):
                        g[j] += added[j]
                for j in range(GATES * TILE):
                    added[j] = sigmoid(g[j])  # the cell gate's weights are doubled, for its tanh
                cell, out = at(cells, group * TILE), at(y.data, time * width + group * TILE)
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
    own: Array,
    memory: Array,
    table: Array,
    lstm: Array,
    size: int,
    latents: Array,
    samples: Array,
) -> None:
    """`table` has the first convolution, four for each stage, and the last."""
    s = view(scratch, float32)
    first, second, third, fourth = s, at(s, size), at(s, 2 * size), at(s, 3 * size)
    me = join(counters, index)
    r = Run(me, view(memory, np.int8), view(table, np.int64), at(s, 4 * size), view(own, float32))
    x = _as_it_is(r, second, latents.shape[1], len(latents))
    x, nothing = Signal(view(latents, float32), x.affine, x.length), Signal(s, s, 0)
    y = x = _convolve(r, 0, x, nothing, False, first)
    for layer in range(2):
        y = _lstm(r, at(view(lstm, np.int64), 2 * layer), y, second if layer else third, fourth)
    for row in range(1, len(table) - 1, 4):
        upsampled = _convolve(r, row, x, y, True, third)
        x = _convolve(r, row + 1, upsampled, nothing, False, first)
        y = _convolve(r, row + 2, upsampled, nothing, True, fourth)
        y = _convolve(r, row + 3, y, nothing, True, second)
    x = _convolve(r, len(table) - 1, x, y, True, third)
    while takes_task(me, 1):
        _read(x, nothing, False, 1, 0, x.length, view(samples, float32))
    wait(me)
