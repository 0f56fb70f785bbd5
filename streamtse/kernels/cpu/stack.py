"""A stack's layers and last norm, as in `model.stack`."""

from typing import NamedTuple

import numpy as np
from numpy import float32

from streamtse.kernels.cpu import LAYER_PARTS, TILE
from streamtse.kernels.cpu.arithmetic import (
    Matrix,
    matrix_at,
    normalise,
    product,
    quantise,
    record_parts,
    row_group,
    row_groups,
    sigmoid,
    tiles_for,
)
from streamtse.kernels.cpu.attention import (
    AttentionWindow,
    Head,
    attend,
    own_row,
    scratch_floats,
    store,
)
from streamtse.kernels.cpu.primitives import Pointer, at, inner, view
from streamtse.kernels.cpu.thread_pool import Member, takes_task, task_of
from streamtse.runtime.backends.base import Array

ATTENTION_NORM, PROJECTIONS, QUERY_BIASES, TABLE, OUTPUT, FEED_FORWARD_NORM, EXPAND, CONTRACT = (
    range(len(LAYER_PARTS))
)
EPSILON = 1e-12
ROWS_IN_CACHE = 96  # so many rows of input stay in a core's own cache, beside a tile
AS_IT_IS, RELU, SILU = range(3)


class Shape(NamedTuple):
    width: int
    heads: int
    layers: int
    relu: int
    farthest: int  # the first distance in the position tables
    widest: int  # of any row that a matrix reads or writes, in whole tiles
    output_norm: int  # where it is in the weights


class Pass(NamedTuple):
    """Rows of so many `places` for each of some sequences, on their way through a stack."""

    me: Member
    shape: Shape
    memory: Pointer
    parts: Pointer  # [layers, LAYER_PARTS]
    sequences: int
    places: int
    sights: Pointer  # [sequences, a AttentionWindow]
    caches: Pointer  # addresses, [sequences, layers]
    cache_tiles: int
    residual: Pointer  # [rows, width]
    result: Pointer  # the last product, [rows, its outputs in whole tiles]
    whole: Pointer  # the next product's input, [rows, widest]
    scales: Pointer  # and its scale for each row
    own: Pointer


def scratch_sizes(shape: Shape, rows: int, columns: int) -> tuple[int, int]:
    """Floats that the threads share, and that each has to itself."""
    head = shape.width // shape.heads
    own = rows * tiles_for(3 * head) * TILE + scratch_floats(head, columns) + 2 * shape.widest
    return rows * (shape.width + 3 * shape.widest // 2 + 1) + TILE, own


@inner
def begin(
    me: Member,
    scratch: Array,
    own: Array,
    memory: Array,
    shape: Shape,
    parts: Array,
    count: int,
    sights: Array,
    caches: Array,
    cache_tiles: int,
) -> Pass:
    rows, result = len(sights) * count, view(scratch, float32)
    whole, residual = at(result, rows * shape.widest), at(result, rows * shape.widest * 3 // 2)
    return Pass(
        me,
        shape,
        view(memory, np.int8),
        view(parts, np.int64),
        len(sights),
        count,
        view(sights, np.int64),
        view(caches, np.int64),
        cache_tiles,
        residual,
        result,
        view(whole, np.int16),
        at(residual, rows * shape.width),
        view(own, float32),
    )


@inner
def _share(count: int, part: int, parts: int) -> tuple[int, int]:
    return count * part // parts, count * (part + 1) // parts


@inner
def add_and_normalise(p: Pass, first: int, adds: bool, norm: int, limit: int) -> None:
    """Add the result to the residual rows from `first` on, and make their norm the next input."""
    rows, width = p.sequences * p.places - first, p.shape.width
    tasks, affine = min(rows, p.me.threads), view(at(p.memory, norm), float32)
    while takes_task(p.me, tasks):
        task = task_of(p.me)
        start, end = _share(rows, task, tasks)
        for row in range(first + start, first + end):
            x, y = at(p.residual, row * width), at(p.result, row * tiles_for(width) * TILE)
            for j in range(width * adds):
                x[j] += y[j]
            normalise(x, width, affine, EPSILON, y)
            p.scales[row] = quantise(y, width, limit, at(p.whole, row * p.shape.widest))


@inner
def _activate(p: Pass, first: int, activation: int, following: Matrix) -> None:
    """Make the result the next input."""
    rows, width = p.sequences * p.places - first, following.inputs
    tasks = min(rows, p.me.threads)
    while takes_task(p.me, tasks):
        task = task_of(p.me)
        start, end = _share(rows, task, tasks)
        for row in range(first + start, first + end):
            x = at(p.result, row * tiles_for(width) * TILE)
            for j in range(width * (activation == RELU)):
                x[j] = float32(0) if x[j] < 0 else x[j]
            for j in range(width * (activation == SILU)):
                x[j] *= sigmoid(x[j])
            p.scales[row] = quantise(x, width, following.limit, at(p.whole, row * p.shape.widest))


@inner
def project(p: Pass, first: int, matrix: Matrix) -> None:
    rows, tiles = p.sequences * p.places - first, tiles_for(matrix.outputs)
    blocks, parts = (rows + ROWS_IN_CACHE - 1) // ROWS_IN_CACHE, min(tiles, p.me.threads)
    while takes_task(p.me, blocks * parts):
        task = task_of(p.me)
        start, end = _share(rows, task // parts, blocks)
        row, (left, right) = first + start, _share(tiles, task % parts, parts)
        product(
            at(p.whole, row * p.shape.widest),
            p.shape.widest,
            at(p.scales, row),
            end - start,
            matrix,
            left,
            right,
            at(p.result, (row * tiles + left) * TILE),
            tiles * TILE,
        )


@inner
def _attention(p: Pass, layer: int, first: int, step: int) -> None:
    """A task for each head, from its projections to its part of the result."""
    heads, width, count = p.shape.heads, p.shape.width // p.shape.heads, p.places
    parts, rows = at(p.parts, layer * len(LAYER_PARTS)), p.sequences * count
    projections, table = matrix_at(p.memory, parts[PROJECTIONS]), matrix_at(p.memory, parts[TABLE])
    tiles, out_stride = tiles_for(3 * width), tiles_for(p.shape.width) * TILE
    stride, scratch = tiles * TILE, at(p.own, rows * tiles * TILE)
    while takes_task(p.me, heads):
        index = task_of(p.me)
        blocks = (rows + ROWS_IN_CACHE - 1) // ROWS_IN_CACHE
        for block in range(blocks):
            row, end = _share(rows, block, blocks)
            product(
                at(p.whole, row * p.shape.widest),
                p.shape.widest,
                at(p.scales, row),
                end - row,
                projections,
                index * tiles,
                (index + 1) * tiles,
                at(p.own, row * stride),
                stride,
            )
        for sequence in range(p.sequences):
            s = at(p.sights, sequence * 8)
            sight = AttentionWindow(s[0], s[1], s[2], s[3], s[4] + step, s[5], s[6], s[7])
            cache = view(p.caches[sequence * p.shape.layers + layer], np.int8)
            head = Head(
                width,
                at(cache, index * p.cache_tiles * record_parts(width)[1]),
                at(view(at(p.memory, parts[QUERY_BIASES]), float32), 2 * width * index),
                table,
                index * tiles_for(table.outputs) // heads,
                p.shape.farthest,
            )
            for place in range(count):
                key = at(p.own, (sequence * count + place) * stride + width)
                store(head, own_row(sight) + place, key, at(key, width), view(scratch, np.int16))
            for group in range(row_groups(count - first)):
                query, size = row_group(count - first, group)
                row = sequence * count + first + query
                attend(
                    head,
                    sight,
                    first + query,
                    size,
                    at(p.own, row * stride),
                    stride,
                    at(p.result, row * out_stride + index * width),
                    out_stride,
                    scratch,
                )


@inner
def through_layers(p: Pass, kept: int, step: int, limit: int) -> None:
    """Leave the last `kept` places' output as the result, and as an input up to `limit`.

    Only a single sequence may keep fewer than all. Each sight is moved on by `step`.
    """
    for layer in range(p.shape.layers):
        parts = at(p.parts, layer * len(LAYER_PARTS))
        first = p.places - kept if layer == p.shape.layers - 1 else 0
        output, expand = matrix_at(p.memory, parts[OUTPUT]), matrix_at(p.memory, parts[EXPAND])
        contract = matrix_at(p.memory, parts[CONTRACT])
        own_limit = matrix_at(p.memory, parts[PROJECTIONS]).limit
        add_and_normalise(p, 0, layer > 0, parts[ATTENTION_NORM], own_limit)
        _attention(p, layer, first, step)
        _activate(p, first, AS_IT_IS, output)
        project(p, first, output)
        add_and_normalise(p, first, True, parts[FEED_FORWARD_NORM], expand.limit)
        project(p, first, expand)
        _activate(p, first, RELU if p.shape.relu else SILU, contract)
        project(p, first, contract)
    add_and_normalise(p, p.places - kept, True, p.shape.output_norm, limit)
