"""The kernel for `model.codecs.mimi.convolutions`. Signals are stored as [time, channels].

In that layout, a convolution is one matrix product whose input rows overlap in memory. Each signal
has room before it for the stream's history, and is stored before the ELU, which a residual skips.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32

from streamtse.kernels.cpu import TILE
from streamtse.kernels.cpu.arithmetic import exp, matrix_at, product, quantise, tiles_for
from streamtse.kernels.cpu.primitives import Pointer, at, inner, kernel, view
from streamtse.kernels.cpu.thread_pool import (
    KernelThreadPool,
    Worker,
    claim_task,
    join,
    task_index,
    wait,
)
from streamtse.runtime.backends.base import Array

BLOCK_FLOATS = 16_384  # the input to one task, unless that would be fewer than MIN_ROWS rows
MIN_ROWS = 36


class Convolution(NamedTuple):
    """One layer. The fields are a row of the manifest's table."""

    matrix: int  # a byte offset in fused.bin
    channels: int  # of its input
    outputs: int  # for each step, before they are spread over `upsampling` steps
    history: int
    stride: int
    upsampling: int
    group: int  # steps in one row of the product, chosen so that its outputs fill tiles
    elu: int
    residual: int


FIELDS = len(Convolution._fields)


@inner
def _row_floats(c: Convolution) -> int:
    """How far the input moves on from one row of the product to the next."""
    return c.group * c.stride * c.channels


@inner
def _block_rows(c: Convolution) -> int:
    return max(BLOCK_FLOATS // _row_floats(c), MIN_ROWS)


@inner
def _copy(source: Pointer, count: int, out: Pointer) -> None:
    for j in range(count):
        out[j] = source[j]


@inner
def _convolve(
    worker: Worker,
    memory: Pointer,
    private: Pointer,
    c: Convolution,
    x: Pointer,
    length: int,
    skipped: Pointer,
    out: Pointer,
) -> None:
    """Convolve `length` steps of `x`, which its history precedes, and add any residual."""
    matrix, rows = matrix_at(memory, c.matrix), (length // c.stride + c.group - 1) // c.group
    blocks, tiles = (rows + _block_rows(c) - 1) // _block_rows(c), tiles_for(matrix.outputs)
    parts = 1 if blocks >= 4 * worker.threads else min(tiles, worker.threads)
    while claim_task(worker, blocks * parts):
        block, part = task_index(worker) // parts, task_index(worker) % parts
        row, end = rows * block // blocks, rows * (block + 1) // blocks
        count = (end - row) * _row_floats(c) + c.history * c.channels
        source = at(x, row * _row_floats(c) - c.history * c.channels)
        if c.elu:
            for j in range(count):
                private[j] = exp(source[j]) - float32(1) if source[j] < 0 else source[j]
            source = private
        scales = at(private, count)
        quantised = view(at(scales, end - row), np.int16)
        scale = quantise(source, count, matrix.limit, quantised)
        for i in range(end - row):
            scales[i] = scale
        left, right, stride = tiles * part // parts, tiles * (part + 1) // parts, tiles * TILE
        first = row * stride + left * TILE
        product(
            quantised,
            _row_floats(c),
            scales,
            end - row,
            matrix,
            left,
            right,
            at(out, first),
            stride,
        )
        for i in range((end - row) * c.residual):
            y, added = at(out, first + i * stride), at(skipped, first + i * stride)
            for j in range((right - left) * TILE):
                y[j] += added[j]


@kernel
def _run(
    counters: Array,
    index: int,
    scratch: Array,
    private: Array,
    memory: Array,
    table: Array,
    margin: int,
    size: int,
    history: Array,
    inputs: Array,
    outputs: Array,
) -> None:
    """The first four arguments come from `KernelThreadPool.run`."""
    worker, past, length = join(counters, index), view(history, float32), len(inputs)
    x = at(view(scratch, float32), margin)
    out, skipped = at(x, size), at(x, 2 * size)
    while claim_task(worker, 1):
        _copy(view(inputs, float32), inputs.size, x)
    for layer in range(len(table)):
        t = at(view(table, np.int64), layer * FIELDS)
        c = Convolution(t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7], t[8])
        kept, end = c.history * c.channels, at(x, length * c.channels)
        while claim_task(worker, 1):
            _copy(past, kept, at(x, -kept))
            _copy(at(end, -kept), kept, past)
            for j in range(_row_floats(c)):  # the last row's group may reach past the end
                end[j] = 0
        _convolve(worker, view(memory, np.int8), view(private, float32), c, x, length, skipped, out)
        past, length = at(past, kept), length // c.stride * c.upsampling
        x, out, skipped = out, skipped, x
    while claim_task(worker, 1):
        _copy(x, outputs.size, view(outputs, float32))
    wait(worker)


def convolve(
    pool: KernelThreadPool, memory: Array, table: Array, history: Array, x: Array
) -> Array:
    """Run the layers of `table` on `x` [time, channels], and update their `history` in place."""
    length, channels = x.shape
    margin, longest, private = 0, x.size, 0
    for c in map(Convolution._make, table.tolist()):
        length, channels = length // c.stride * c.upsampling, c.outputs // c.upsampling
        margin = max(margin, c.history * c.channels, _row_floats(c), c.group * c.outputs)
        longest = max(longest, length * channels)
        private = max(private, 2 * (_block_rows(c) * (_row_floats(c) + 1) + c.history * c.channels))
    margin = tiles_for(margin) * TILE
    size, out = tiles_for(longest) * TILE + 2 * margin, np.empty((length, channels), np.float32)
    pool.run(_run, 3 * size, private, memory, table, margin, size, history, x, out)
    return out
