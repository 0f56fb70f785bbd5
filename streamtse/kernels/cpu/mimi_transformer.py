"""The kernel for the layers of `model.codecs.mimi.transformer`.

Its window is short, so its KV cache stays FP32. Keys and values are both [head_width, rows], so
that every inner loop runs along the rows.
"""

import numpy as np
from numpy import float32

from streamtse.kernels.cpu import HEADER_BYTES, TILE
from streamtse.kernels.cpu.arithmetic import exp, matrix_at, tiles_for
from streamtse.kernels.cpu.primitives import Pointer, at, greater, inner, kernel, view
from streamtse.kernels.cpu.stack import (
    GELU,
    IDENTITY,
    Pass,
    Shape,
    activate,
    add_and_normalise,
    project,
    scratch_sizes,
    start_pass,
)
from streamtse.kernels.cpu.thread_pool import KernelThreadPool, claim_task, join, task_index, wait
from streamtse.runtime.backends.base import Array

# The byte offsets in fused.bin that make up a layer's row of the manifest's table.
PARTS = 6
ATTENTION_NORM, PROJECTIONS, OUTPUT, FEED_FORWARD_NORM, EXPAND, CONTRACT = range(PARTS)
EPSILON = 1e-5
MASKED = float32(-1e30)
AT_ONCE = 4  # of a head's columns, so that the scores are read a quarter as often
ONE_SEQUENCE = np.zeros((1, 0), np.int64)


@inner
def _rotate(x: Pointer, width: int, rotation: Pointer, scale: float32) -> None:
    half = width // 2
    for j in range(half):
        real, imaginary = x[j] * scale, x[half + j] * scale
        x[j] = real * rotation[j] - imaginary * rotation[half + j]
        x[half + j] = imaginary * rotation[j] + real * rotation[half + j]


@inner
def _attend(
    query: Pointer, width: int, cache: Pointer, rows: int, scores: Pointer, out: Pointer
) -> None:
    """Attend over one head's cache [2, width, rows], from `scores` [rows] that hold the mask."""
    for j in range(0, width, AT_ONCE):
        a, b, c, d = query[j], query[j + 1], query[j + 2], query[j + 3]
        x = at(cache, j * rows)
        for i in range(rows):
            scores[i] += a * x[i] + b * x[rows + i] + c * x[2 * rows + i] + d * x[3 * rows + i]
    best, total = MASKED, float32(0)
    for i in range(rows):
        best = greater(best, scores[i])
    for i in range(rows):
        scores[i] = exp(scores[i] - best)
        total += scores[i]
    for j in range(0, width, AT_ONCE):
        a = b = c = d = float32(0)
        x = at(cache, (width + j) * rows)
        for i in range(rows):
            a += scores[i] * x[i]
            b += scores[i] * x[rows + i]
            c += scores[i] * x[2 * rows + i]
            d += scores[i] * x[3 * rows + i]
        out[j], out[j + 1], out[j + 2], out[j + 3] = a / total, b / total, c / total, d / total


@inner
def _attention(
    p: Pass, caches: Pointer, rows: int, rotation: Pointer, mask: Array, start: int, out: Pointer
) -> None:
    """Attend from the queries, keys and values in `p.result`, with one task for each head."""
    width, full = p.shape.width // p.shape.heads, p.shape.width
    stride, capacity = tiles_for(3 * full) * TILE, mask.shape[1]
    while claim_task(p.worker, p.shape.heads):
        head = task_index(p.worker)
        cache = at(caches, head * 2 * width * rows)
        for position in range(p.positions):
            query, turn = (
                at(p.result, position * stride + head * width),
                at(rotation, position * width),
            )
            _rotate(query, width, turn, float32(1 / np.sqrt(width)))
            _rotate(at(query, full), width, turn, float32(1))
            for j in range(width):
                cache[j * rows + start + position] = query[full + j]
                cache[(width + j) * rows + start + position] = query[2 * full + j]
        for position in range(p.positions):
            own = at(view(mask, float32), position * capacity)
            for i in range(capacity):
                p.private[i] = own[i]
            for i in range(capacity, rows):
                p.private[i] = MASKED
            query = at(p.result, position * stride + head * width)
            attended = at(out, position * tiles_for(full) * TILE + head * width)
            _attend(query, width, cache, rows, p.private, attended)


@kernel
def _run(
    counters: Array,
    index: int,
    scratch: Array,
    private: Array,
    memory: Array,
    shape: Shape,
    table: Array,
    sequences: Array,
    caches: Array,
    x: Array,
    rotation: Array,
    mask: Array,
    start: int,
    attended: Array,
    out: Array,
) -> None:
    """The first four arguments come from `KernelThreadPool.run`."""
    worker, count, width = join(counters, index), len(x), shape.width
    p = start_pass(worker, scratch, private, memory, shape, table, count, sequences, sequences, 0)
    while claim_task(worker, 1):
        for j in range(x.size):
            p.residual[j] = view(x, float32)[j]
    for layer in range(len(table)):
        parts, rows = at(p.parts, layer * PARTS), caches.shape[4]
        projections, output = (
            matrix_at(p.memory, parts[PROJECTIONS]),
            matrix_at(p.memory, parts[OUTPUT]),
        )
        expand, contract = matrix_at(p.memory, parts[EXPAND]), matrix_at(p.memory, parts[CONTRACT])
        add_and_normalise(p, 0, layer > 0, parts[ATTENTION_NORM], projections.limit, EPSILON)
        project(p, 0, projections)
        own = at(view(caches, float32), layer * 2 * width * rows)
        _attention(p, own, rows, view(rotation, float32), mask, start, view(attended, float32))
        while claim_task(worker, 1):
            for j in range(attended.size):
                p.result[j] = view(attended, float32)[j]
        activate(p, 0, IDENTITY, output)
        project(p, 0, output)
        add_and_normalise(p, 0, True, parts[FEED_FORWARD_NORM], expand.limit, EPSILON)
        project(p, 0, expand)
        activate(p, 0, GELU, contract)
        project(p, 0, contract)
    while claim_task(worker, 1):
        for row in range(count):
            added = at(p.result, row * tiles_for(width) * TILE)
            for j in range(width):
                out[row, j] = p.residual[row * width + j] + added[j]
    wait(worker)


def transform(
    pool: KernelThreadPool,
    memory: Array,
    table: Array,
    caches: Array,
    x: Array,
    rotation: Array,
    mask: Array,
    start: int,
) -> Array:
    """Run the layers of `table` on `x` [positions, width], writing `caches` from row `start` on.

    `caches` is [layers, heads, 2, head_width, rows], `rotation` is [positions, head_width] and
    `mask` is [positions, the rows that are in use].
    """
    count, width = x.shape
    # A matrix's header begins with its count of inputs.
    hidden = (memory[row[CONTRACT] :][:HEADER_BYTES].view(np.int64)[0] for row in table)
    widest = tiles_for(int(max([3 * width, *hidden]))) * TILE
    shape = Shape(width, caches.shape[1], len(table), 0, 0, widest, 0)
    attended, out = np.empty((count, tiles_for(width) * TILE), np.float32), np.empty_like(x)
    inputs = memory, shape, table, ONE_SEQUENCE, caches, x, rotation, mask, start, attended, out
    pool.run(_run, scratch_sizes(shape, count, 0)[0], caches.shape[4], *inputs)
    return out
