"""SELM's steps for the CPU, fused into one Numba function. Weights are bytes; arithmetic is FP32.

A step is a row of phases: the embedding, each layer's attention and feed-forward, and the logits.
A phase has a task for each head. Threads claim tasks in order, and whoever ends a phase sums it
up, so any number of threads, arriving at any time, give the same result.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32

from streamtse.runtime.backends.base import Array
from streamtse.runtime.fused import TILE
from streamtse.runtime.fused.primitives import atomic, compiled, product, tiled_product

CLAIMED, FINISHED, OPEN = 0, 16, 32  # counters, a cache line apart
UNSEEN = float32(-1e30)
# Keys are stored as `export.int8_operators` stores them.
KEY_LIMIT, UNSIGNED_ZERO, SMALLEST_SCALE = 63, 128, 1e-7


class Weights(NamedTuple):
    """Most have leading axes of layers and tasks. Matrices are in tiles."""

    embedding: Array  # [2, tokens, width]: the codebooks through the input layer
    norms: Array  # [norms, 2, width]: the input's, two for each layer, and the output's
    projections: Array  # [width, 3 * head]
    projections_affine: Array  # a scale and a bias for each output
    query_biases: Array  # [2, head]
    table: Array  # [head, distances]
    table_scale: Array
    output: Array  # [head, width]
    expand: Array  # [width, share]
    expand_affine: Array
    contract: Array  # [share, width]
    summed_affine: Array  # of `output` and `contract`, which the tasks' sums go through
    logits: Array  # [width, share]; no axis of layers
    logits_affine: Array


class Place(NamedTuple):
    """The first step's query, in the terms of `model.layout.Layout`."""

    prefix: int
    prefix_length: int
    block: int
    blocks: int
    chunk: int
    offset: int
    padding: int


class Draw(NamedTuple):
    frame: int
    steps: int
    top_k: int
    may_end: int
    uniform: Array  # [frames, 2]
    tokens: Array  # [frames, 2]
    logits: Array  # [2, tokens], of the last step


@compiled
def _linear(x: Array, matrix: Array, affine: Array, y: Array) -> None:
    tiled_product(x, matrix, y)
    for j in range(len(y)):
        y[j] = y[j] * affine[0, j] + affine[1, j]


@compiled
def _normalise(x: Array, affine: Array, epsilon: float, y: Array) -> None:
    mean, power = float32(0), float32(0)
    for j in range(len(x)):
        mean += x[j] / float32(len(x))
    for j in range(len(x)):
        power += (x[j] - mean) * (x[j] - mean)
    scale = float32(1 / np.sqrt(power / len(x) + epsilon))
    for j in range(len(x)):
        y[j] = (x[j] - mean) * scale * affine[0, j] + affine[1, j]


@compiled
def _distances(place: Place, step: int, distances: Array) -> int:
    """Each cache row's distance, or -1 if it is hidden. Return the query's own row."""
    prefix, prefix_length, block, blocks, chunk, offset, padding = place
    offset += step
    for row in range(prefix):
        from_end = prefix - row
        distance = min(chunk, blocks - 1) * block + offset + from_end
        distances[row] = distance if from_end <= prefix_length else -1
    for ring in range(blocks):
        age = (chunk + blocks - ring) % blocks
        for row in range(block):
            written = (chunk - age) * block + row >= padding
            distance = max(age * block + offset - row, -1)
            distances[prefix + ring * block + row] = distance if written else -1
    return prefix + chunk % blocks * block + offset


@compiled
def _attend(
    w: Weights, layer: int, head: int, x: Array, memory: Array, starts: Array, distances: Array,
    row: int, scratch: Array, out: Array,
) -> None:  # fmt: skip
    size, rows = w.query_biases.shape[3], len(distances)
    cells = size * rows
    keys = memory[starts[0] + head * cells :][:cells].view(np.int8).reshape(size, rows)
    scales = memory[starts[1] + 4 * head * rows :][: 4 * rows].view(float32)
    offsets = memory[starts[2] + 4 * head * rows :][: 4 * rows].view(np.int32)
    values = memory[starts[3] + 4 * head * cells :][: 4 * cells].view(float32).reshape(rows, size)

    own, query, peak = scratch[0, : 3 * size], scratch[1, :size], float32(0)
    _linear(x, w.projections[layer, head], w.projections_affine[layer, head], own)
    for j in range(size):
        peak = max(peak, abs(own[size + j]))
    scale, total = peak / KEY_LIMIT + SMALLEST_SCALE, 0
    for j in range(size):
        keys[j, row] = np.rint(own[size + j] / scale)
        total += keys[j, row]
        values[row, j] = own[2 * size + j]
    scales[row], offsets[row] = scale / np.sqrt(size), UNSIGNED_ZERO * total

    scores, by_distance = scratch[2, :rows], scratch[3, : -(-rows // TILE) * TILE]
    for j in range(size):
        query[j] = own[j] + w.query_biases[layer, head, 0, j]
        own[j] += w.query_biases[layer, head, 1, j]
    product(query, keys, scores)
    tiled_product(own[:size], w.table[layer, head], by_distance)
    best, table_scale = UNSEEN, w.table_scale[layer, head]
    for j in range(rows):
        far = np.uint32(max(distances[j], 0))
        score = scores[j] * scales[j] + by_distance[far] * table_scale[far]
        scores[j] = score if distances[j] >= 0 else UNSEEN
        best = scores[j] if scores[j] > best else best
    weight = float32(0)
    for j in range(rows):
        # exp(t) as the 256th power of a short series, since this form vectorises.
        t = (scores[j] - best) * float32(1 / 256)
        t = (
            float32(0)
            if t < -0.125
            else float32(1) + t + t * t * (float32(0.5) + t * float32(1 / 6))
        )
        for _ in range(8):
            t *= t
        scores[j] = t
        weight += t
    product(scores, values, query)
    for j in range(size):
        query[j] /= weight
    tiled_product(query, w.output[layer, head], out)


@compiled
def _sample(logits: Array, top_k: int, uniform: float, scratch: Array) -> int:
    """As `model.sampling.sample`."""
    tokens, running, total = scratch[0].view(np.int32), scratch[1], float32(0)
    for token in range(len(logits)):  # an insertion sort of the best so far
        rank = min(token, top_k)
        while rank and logits[token] > logits[tokens[rank - 1]]:
            tokens[rank] = tokens[rank - 1]
            rank -= 1
        tokens[rank] = token
    for rank in range(top_k):
        total += np.exp(logits[tokens[rank]] - logits[tokens[0]])
        running[rank] = total
    rank = 0
    while rank < top_k - 1 and running[rank] <= uniform * total:
        rank += 1
    return tokens[rank]


@compiled
def decode(
    w: Weights, place: Place, draw: Draw, memory: Array, starts: Array, counters: Array,
    shared: Array, distances: Array, scratch: Array,
) -> None:  # fmt: skip
    """`starts` [layers, 4] are the caches' places in `memory`. `counters` start at zero.

    `shared` [tasks + 3, any] and `distances` [rows + 1] are scratch for all threads, and
    `scratch` [4, any] for this one.
    """
    (layers, tasks), width = w.output.shape[:2], w.norms.shape[2]
    residual, x, logits = shared[tasks, :width], shared[tasks + 1, :width], shared[tasks + 2]
    hidden, phases = scratch[0, : w.expand_affine.shape[3]], 2 * layers + 2
    share, size = w.logits_affine.shape[2], draw.logits.shape[1]
    while True:
        now, task = divmod(atomic(counters, CLAIMED, 1), tasks)
        while atomic(counters, OPEN, None) < min(now, draw.steps * phases):
            pass
        step, phase = divmod(now, phases)
        if step >= draw.steps:
            return
        layer, out = (phase - 1) // 2, shared[task, :width]
        if phase == phases - 1:
            _linear(x, w.logits[task], w.logits_affine[task], logits[task * share :][:share])
        elif phase % 2:
            seen, row = distances[:-1], distances[-1]
            _attend(w, layer, task, x, memory, starts[layer], seen, row, scratch, out)
        elif phase:
            _linear(x, w.expand[layer, task], w.expand_affine[layer, task], hidden)
            for j in range(len(hidden)):
                hidden[j] = 0 if hidden[j] < 0 else hidden[j]
            tiled_product(hidden, w.contract[layer, task], out)
        if (atomic(counters, FINISHED, 1) + 1) % tasks:
            continue

        frame = draw.frame + step
        if phase == phases - 1:
            for book in range(2):
                own = logits[book * (size + 1) :][: size + draw.may_end]
                for j in range(size):
                    draw.logits[book, j] = own[j]
                draw.tokens[frame, book] = _sample(
                    own, draw.top_k, draw.uniform[frame, book], scratch
                )
        else:
            if phase:
                affine, total = w.summed_affine[phase - 1], shared[0, :width]
                for other in range(1, tasks):
                    for j in range(width):
                        total[j] += shared[other, j]
                for j in range(width):
                    residual[j] += total[j] * affine[0, j] + affine[1, j]
            else:
                distances[-1] = _distances(place, step, distances)
                first, second = draw.tokens[frame - 1, 0], draw.tokens[frame - 1, 1]
                for j in range(width):
                    x[j] = w.embedding[0, first, j] + w.embedding[1, second, j]
                _normalise(x, w.norms[0], 1e-5, residual)
                for j in range(width):
                    residual[j] = 0 if residual[j] < 0 else residual[j]
            _normalise(residual, w.norms[phase + 1], 1e-12, x)
        atomic(counters, OPEN, 1)
