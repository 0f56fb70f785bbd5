"""The kernel for a Transformer stack: either one pass over given positions, or a decode loop."""

from typing import NamedTuple

import numpy as np
from numpy import float32

from streamtse.kernels.cpu import INT16_LIMIT, TILE
from streamtse.kernels.cpu.arithmetic import matrix_at, normalise, tiles_for
from streamtse.kernels.cpu.primitives import Pointer, at, inner, kernel, view
from streamtse.kernels.cpu.stack import Pass, Shape, project, run_layers, start_pass
from streamtse.kernels.cpu.thread_pool import claim_task, join, task_index, wait
from streamtse.runtime.backends.base import Array

INPUT_EPSILON = 1e-5


class Vocabulary(NamedTuple):
    """A language model's embeddings and output layer. The fields are keys in the manifest."""

    books: int  # codebooks, and so tokens in a frame
    size: int  # of a codebook; its logits may have one more, for the end token
    # The rest are byte offsets in fused.bin.
    embedding: int  # [books, size, width], with the input layer already applied
    input_norm: int
    logits: int  # the output layer's matrix


class SamplingState(NamedTuple):
    """The buffers that the decode loop reads and fills. The first axis is the sequence."""

    frame: Array  # the next frame to generate
    top_k: Array
    may_end: Array  # 1 if the end token may be sampled, or else 0
    uniform: Array  # [sequences, frames, books]
    tokens: Array  # [sequences, frames, books]
    logits: Array  # [sequences, books, size], of the last step


@inner
def _sample(logits: Pointer, count: int, top_k: int, uniform: float, scratch: Pointer) -> int:
    """Sample a token from `logits` [count], as `model.layers.sampling.sample` does."""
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
def _embed(p: Pass, vocabulary: Vocabulary, sampling: SamplingState, step: int) -> None:
    """Embed each sequence's previous frame of tokens, as its row of the residual stream."""
    width, embedding = p.shape.width, view(at(p.memory, vocabulary.embedding), float32)
    while claim_task(p.worker, p.sequences):
        row = task_index(p.worker)
        x = at(p.residual, row * width)
        for j in range(width):
            p.private[j] = 0
        for book in range(vocabulary.books):
            token = sampling.tokens[row, sampling.frame[row] + step - 1, book]
            entry = at(embedding, (book * vocabulary.size + token) * width)
            for j in range(width):
                p.private[j] += entry[j]
        normalise(
            p.private, width, view(at(p.memory, vocabulary.input_norm), float32), INPUT_EPSILON, x
        )
        if p.shape.relu:
            for j in range(width):
                x[j] = float32(0) if x[j] < 0 else x[j]


@inner
def _sample_frame(p: Pass, vocabulary: Vocabulary, sampling: SamplingState, step: int) -> None:
    """Compute the logits, and sample each sequence's next token from each codebook."""
    matrix = matrix_at(p.memory, vocabulary.logits)
    project(p, 0, matrix)
    while claim_task(p.worker, p.sequences * vocabulary.books):
        task = task_index(p.worker)
        row, book = task // vocabulary.books, task % vocabulary.books
        start = row * tiles_for(matrix.outputs) * TILE + book * matrix.outputs // vocabulary.books
        logits, frame = at(p.result, start), sampling.frame[row] + step
        for j in range(vocabulary.size):
            sampling.logits[row, book, j] = logits[j]
        top_k, uniform = max(sampling.top_k[row], 1), sampling.uniform[row, frame, book]
        token = _sample(logits, vocabulary.size + sampling.may_end[row], top_k, uniform, p.private)
        sampling.tokens[row, frame, book] = token


@kernel
def run_stack(
    counters: Array,
    index: int,
    scratch: Array,
    private: Array,
    memory: Array,
    shape: Shape,
    parts: Array,
    windows: Array,
    caches: Array,
    cache_tiles: int,
    x: Array,
    out: Array,
    vocabulary: Vocabulary,
    sampling: SamplingState,
    steps: int,
) -> None:
    """Run a stack's layers on given inputs, or generate tokens.

    If `x` [positions, width] has rows, make one pass over them, and write the outputs of the last
    positions to `out` [kept, width]. If it is empty, take `steps` decode steps for every sequence,
    writing to `sampling`. Both are one kernel, so that the layers are compiled and loaded once.

    The first four arguments come from `KernelThreadPool.run`. See `stack.Pass` for the others.
    """
    worker, width = join(counters, index), shape.width
    p = start_pass(
        worker, scratch, private, memory, shape, parts, max(len(x), 1), windows, caches, cache_tiles
    )
    for step in range(steps):
        if len(x):
            while claim_task(worker, 1):
                for j in range(x.size):
                    p.residual[j] = view(x, float32)[j]
        else:
            _embed(p, vocabulary, sampling, step)
        limit = INT16_LIMIT if len(x) else matrix_at(p.memory, vocabulary.logits).limit
        run_layers(p, max(len(out), 1), step, limit)
        if len(x):
            while claim_task(worker, 1):
                for row in range(len(out)):
                    y = at(p.result, (len(x) - len(out) + row) * tiles_for(width) * TILE)
                    for j in range(width):
                        out[row, j] = y[j]
        else:
            _sample_frame(p, vocabulary, sampling, step)
    wait(worker)
