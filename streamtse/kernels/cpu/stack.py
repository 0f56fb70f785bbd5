"""A stack's layers and its final norm, computed as in `model.layers.stack`."""

from typing import NamedTuple

import numpy as np
from numpy import float32

from streamtse.kernels.cpu import LAYER_PARTS, TILE
from streamtse.kernels.cpu.arithmetic import (
    Matrix,
    matrix_at,
    normal_probability,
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
    first_new_row,
    scratch_floats,
    store,
)
from streamtse.kernels.cpu.primitives import Pointer, at, inner, view
from streamtse.kernels.cpu.thread_pool import Worker, claim_task, task_index
from streamtse.runtime.backends.base import Array

ATTENTION_NORM, PROJECTIONS, QUERY_BIASES, TABLE, OUTPUT, FEED_FORWARD_NORM, EXPAND, CONTRACT = (
    range(len(LAYER_PARTS))
)
EPSILON = 1e-12
ROWS_IN_CACHE = 96  # this many input rows fit in a core's own cache, beside a tile of weights
IDENTITY, RELU, SILU, GELU = range(4)


class Shape(NamedTuple):
    """A stack's sizes. The fields are keys in the manifest."""

    width: int
    heads: int
    layers: int
    relu: int  # 1 for ReLU, 0 for SiLU
    farthest: int  # the largest distance in the position tables
    widest: int  # the longest row that a matrix reads or writes, rounded up to whole tiles
    output_norm: int  # its byte offset in fused.bin


class Pass(NamedTuple):
    """One worker's view of a pass through a stack, which has `sequences * positions` rows."""

    worker: Worker
    shape: Shape
    memory: Pointer  # fused.bin
    parts: Pointer  # byte offsets in it, [layers, LAYER_PARTS]
    sequences: int
    positions: int
    windows: Pointer  # [sequences, the fields of an AttentionWindow]
    caches: Pointer  # the KV caches' addresses, [sequences, layers]
    cache_tiles: int  # records in each head's cache
    residual: Pointer  # [rows, width]
    result: Pointer  # the last product's FP32 output, [rows, outputs rounded up to whole tiles]
    quantised: Pointer  # the next product's INT16 input, [rows, widest]
    scales: Pointer  # that input's scales, [rows]
    private: Pointer  # this worker's scratch


def scratch_sizes(shape: Shape, rows: int, columns: int) -> tuple[int, int]:
    """Return the floats of scratch that the workers share, and that each has to itself."""
    head = shape.width // shape.heads
    private = rows * tiles_for(3 * head) * TILE + scratch_floats(head, columns) + 2 * shape.widest
    return rows * (shape.width + 3 * shape.widest // 2 + 1) + TILE, private


@inner
def start_pass(
    worker: Worker,
    scratch: Array,
    private: Array,
    memory: Array,
    shape: Shape,
    parts: Array,
    count: int,
    windows: Array,
    caches: Array,
    cache_tiles: int,
) -> Pass:
    """Divide the scratch into the buffers of a pass over `count` positions of each sequence."""
    rows, result = len(windows) * count, view(scratch, float32)
    quantised, residual = at(result, rows * shape.widest), at(result, rows * shape.widest * 3 // 2)
    return Pass(
        worker,
        shape,
        view(memory, np.int8),
        view(parts, np.int64),
        len(windows),
        count,
        view(windows, np.int64),
        view(caches, np.int64),
        cache_tiles,
        residual,
        result,
        view(quantised, np.int16),
        at(residual, rows * shape.width),
        view(private, float32),
    )


@inner
def _share(count: int, part: int, parts: int) -> tuple[int, int]:
    """Return the start and end of one of `parts` nearly equal shares of `count` items."""
    return count * part // parts, count * (part + 1) // parts


@inner
def add_and_normalise(
    p: Pass, first: int, adds: bool, norm: int, limit: int, epsilon: float
) -> None:
    """Add `p.result` to the residual stream if `adds`, and apply the LayerNorm at offset `norm`.

    It covers the rows from `first` on. The output replaces `p.result`, and is also quantised to
    within `limit` as the next product's input.
    """
    rows, width = p.sequences * p.positions - first, p.shape.width
    tasks, affine = min(rows, p.worker.threads), view(at(p.memory, norm), float32)
    while claim_task(p.worker, tasks):
        task = task_index(p.worker)
        start, end = _share(rows, task, tasks)
        for row in range(first + start, first + end):
            x, y = at(p.residual, row * width), at(p.result, row * tiles_for(width) * TILE)
            if adds:
                for j in range(width):
                    x[j] += y[j]
            normalise(x, width, affine, epsilon, y)
            p.scales[row] = quantise(y, width, limit, at(p.quantised, row * p.shape.widest))


@inner
def activate(p: Pass, first: int, activation: int, following: Matrix) -> None:
    """Apply an activation to `p.result` from row `first` on, and quantise it for `following`."""
    rows, width = p.sequences * p.positions - first, following.inputs
    tasks = min(rows, p.worker.threads)
    while claim_task(p.worker, tasks):
        task = task_index(p.worker)
        start, end = _share(rows, task, tasks)
        for row in range(first + start, first + end):
            x = at(p.result, row * tiles_for(width) * TILE)
            if activation == RELU:
                for j in range(width):
                    x[j] = float32(0) if x[j] < 0 else x[j]
            elif activation == SILU:
                for j in range(width):
                    x[j] *= sigmoid(x[j])
            elif activation == GELU:
                for j in range(width):
                    x[j] *= normal_probability(x[j])
            p.scales[row] = quantise(
                x, width, following.limit, at(p.quantised, row * p.shape.widest)
            )


@inner
def project(p: Pass, first: int, matrix: Matrix) -> None:
    """Apply a linear layer to `p.quantised` from row `first` on, writing to `p.result`."""
    rows, tiles = p.sequences * p.positions - first, tiles_for(matrix.outputs)
    blocks, parts = (rows + ROWS_IN_CACHE - 1) // ROWS_IN_CACHE, min(tiles, p.worker.threads)
    while claim_task(p.worker, blocks * parts):
        task = task_index(p.worker)
        start, end = _share(rows, task // parts, blocks)
        row, (left, right) = first + start, _share(tiles, task % parts, parts)
        product(
            at(p.quantised, row * p.shape.widest),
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
    """Run a layer's attention, with one task for each head.

    A task computes the head's queries, keys and values, stores the keys and values, and writes the
    head's columns of `p.result` for the positions from `first` on.
    """
    heads, width, count = p.shape.heads, p.shape.width // p.shape.heads, p.positions
    parts, rows = at(p.parts, layer * len(LAYER_PARTS)), p.sequences * count
    projections, table = matrix_at(p.memory, parts[PROJECTIONS]), matrix_at(p.memory, parts[TABLE])
    tiles, out_stride = tiles_for(3 * width), tiles_for(p.shape.width) * TILE
    stride, scratch = tiles * TILE, at(p.private, rows * tiles * TILE)
    while claim_task(p.worker, heads):
        index = task_index(p.worker)
        blocks = (rows + ROWS_IN_CACHE - 1) // ROWS_IN_CACHE
        for block in range(blocks):
            row, end = _share(rows, block, blocks)
            product(
                at(p.quantised, row * p.shape.widest),
                p.shape.widest,
                at(p.scales, row),
                end - row,
                projections,
                index * tiles,
                (index + 1) * tiles,
                at(p.private, row * stride),
                stride,
            )
        for sequence in range(p.sequences):
            s = at(p.windows, sequence * 8)
            window = AttentionWindow(s[0], s[1], s[2], s[3], s[4] + step, s[5], s[6], s[7])
            cache = view(p.caches[sequence * p.shape.layers + layer], np.int8)
            head = Head(
                width,
                at(cache, index * p.cache_tiles * record_parts(width)[1]),
                at(view(at(p.memory, parts[QUERY_BIASES]), float32), 2 * width * index),
                table,
                index * tiles_for(table.outputs) // heads,
                p.shape.farthest,
            )
            for position in range(count):
                key = at(p.private, (sequence * count + position) * stride + width)
                store(
                    head,
                    first_new_row(window) + position,
                    key,
                    at(key, width),
                    view(scratch, np.int16),
                )
            for group in range(row_groups(count - first)):
                query, size = row_group(count - first, group)
                row = sequence * count + first + query
                attend(
                    head,
                    window,
                    first + query,
                    size,
                    at(p.private, row * stride),
                    stride,
                    at(p.result, row * out_stride + index * width),
                    out_stride,
                    scratch,
                )


@inner
def run_layers(p: Pass, kept: int, step: int, limit: int) -> None:
    """Run all layers on `p.residual`, leaving the last `kept` positions' outputs in `p.result`.

    They are also quantised to within `limit`, for the output layer. `kept` may be fewer than all
    positions only if there is one sequence. `step` advances each attention window by that many
    positions, for the decode loop.
    """
    for layer in range(p.shape.layers):
        parts = at(p.parts, layer * len(LAYER_PARTS))
        first = p.positions - kept if layer == p.shape.layers - 1 else 0
        output, expand = matrix_at(p.memory, parts[OUTPUT]), matrix_at(p.memory, parts[EXPAND])
        contract = matrix_at(p.memory, parts[CONTRACT])
        input_limit = matrix_at(p.memory, parts[PROJECTIONS]).limit
        add_and_normalise(p, 0, layer > 0, parts[ATTENTION_NORM], input_limit, EPSILON)
        _attention(p, layer, first, step)
        activate(p, first, IDENTITY, output)
        project(p, first, output)
        add_and_normalise(p, first, True, parts[FEED_FORWARD_NORM], expand.limit, EPSILON)
        project(p, first, expand)
        activate(p, first, RELU if p.shape.relu else SILU, contract)
        project(p, first, contract)
    add_and_normalise(p, p.positions - kept, True, p.shape.output_norm, limit, EPSILON)
