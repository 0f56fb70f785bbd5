"""The kernel for stacks: one pass over given places, or a whole decode loop."""

from typing import NamedTuple

import numpy as np
from numpy import float32

from streamtse.kernels.cpu import TILE, WORD_LIMIT
from streamtse.kernels.cpu.arithmetic import matrix_at, normalise, tiles_for
from streamtse.kernels.cpu.primitives import Pointer, at, inner, kernel, view
from streamtse.kernels.cpu.stack import Pass, Shape, begin, project, through_layers
from streamtse.kernels.cpu.thread_pool import join, takes_task, task_of, wait
from streamtse.runtime.backends.base import Array

INPUT_EPSILON = 1e-5


class Vocabulary(NamedTuple):
    books: int
    size: int  # a book's logits may have an end token after these
    embedding: int  # where these are in the weights: [books, size, width], through the input layer
    input_norm: int
    logits: int


class Draws(NamedTuple):
    """For each sequence."""

    frame: Array
    top_k: Array
    may_end: Array
    uniform: Array  # [frames, books]
    tokens: Array  # [frames, books]
    logits: Array  # [books, size], of the last step


@inner
def _sample(logits: Pointer, count: int, top_k: int, uniform: float, scratch: Pointer) -> int:
    """As `model.sampling.sample`."""
    tokens, running, total = view(scratch, np.int32), at(scratch, top_k + 1), float32(0)
    for token in range(count):  # an insertion sort of the best so far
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


@inner
def _embed(p: Pass, words: Vocabulary, draws: Draws, step: int) -> None:
    width, embedding = p.shape.width, view(at(p.memory, words.embedding), float32)
    while takes_task(p.me, p.sequences):
        row = task_of(p.me)
        x = at(p.residual, row * width)
        for j in range(width):
            p.own[j] = 0
        for book in range(words.books):
            token = draws.tokens[row, draws.frame[row] + step - 1, book]
            entry = at(embedding, (book * words.size + token) * width)
            for j in range(width):
                p.own[j] += entry[j]
        normalise(p.own, width, view(at(p.memory, words.input_norm), float32), INPUT_EPSILON, x)
        for j in range(width * p.shape.relu):
            x[j] = float32(0) if x[j] < 0 else x[j]


@inner
def _draw(p: Pass, words: Vocabulary, draws: Draws, step: int) -> None:
    matrix = matrix_at(p.memory, words.logits)
    project(p, 0, matrix)
    while takes_task(p.me, p.sequences * words.books):
        task = task_of(p.me)
        row, book = task // words.books, task % words.books
        start = row * tiles_for(matrix.outputs) * TILE + book * matrix.outputs // words.books
        logits, frame = at(p.result, start), draws.frame[row] + step
        for j in range(words.size):
            draws.logits[row, book, j] = logits[j]
        top_k, uniform = max(draws.top_k[row], 1), draws.uniform[row, frame, book]
        token = _sample(logits, words.size + draws.may_end[row], top_k, uniform, p.own)
        draws.tokens[row, frame, book] = token


@kernel
def run_stack(
    counters: Array,
    index: int,
    scratch: Array,
    own: Array,
    memory: Array,
    shape: Shape,
    parts: Array,
    sights: Array,
    caches: Array,
    cache_tiles: int,
    x: Array,
    out: Array,
    words: Vocabulary,
    draws: Draws,
    steps: int,
) -> None:
    """With rows in `x`, fill `out` with the last of their outputs. With none, take `steps` steps.

    It is one kernel, so that the layers are compiled and loaded once.
    """
    me, width = join(counters, index), shape.width
    p = begin(me, scratch, own, memory, shape, parts, max(len(x), 1), sights, caches, cache_tiles)
    for step in range(steps):
        if len(x):
            while takes_task(me, 1):
                for j in range(x.size):
                    p.residual[j] = view(x, float32)[j]
        else:
            _embed(p, words, draws, step)
        limit = WORD_LIMIT if len(x) else matrix_at(p.memory, words.logits).limit
        through_layers(p, max(len(out), 1), step, limit)
        if len(x):
            while takes_task(me, 1):
                for row in range(len(out)):
                    y = at(p.result, (len(x) - len(out) + row) * tiles_for(width) * TILE)
                    for j in range(width):
                        out[row, j] = y[j]
        else:
            _draw(p, words, draws, step)
    wait(me)
