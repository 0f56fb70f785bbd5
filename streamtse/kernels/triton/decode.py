"""The Triton source. Weights and caches are FP16, and all arithmetic is FP32.

Capitals are fixed at compile time. A `_SPAN` is its size rounded up to a power of two.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

UNSEEN = tl.constexpr(-1e30)


@triton.jit
def normalised(
    x: tensor, gain: tensor, shift: tensor, WIDTH: constexpr, SPAN: constexpr, EPS: constexpr
) -> tensor:
    column = tl.arange(0, SPAN)
    real = column < WIDTH
    x = tl.where(real, x - tl.sum(x) / WIDTH, 0.0)
    x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + EPS)
    return x * tl.load(gain + column, real, 0.0) + tl.load(shift + column, real, 0.0)


@triton.jit
def embed(
    tokens: tensor,
    frame: tensor,
    projected: tensor,
    gain: tensor,
    shift: tensor,
    out: tensor,
    SIZE: constexpr,
    WIDTH: constexpr,
    WIDTH_SPAN: constexpr,
    EPS: constexpr,
) -> None:
    """The last frame through the input layer. `projected` is the codebooks times its matrix."""
    column = tl.arange(0, WIDTH_SPAN)
    real = column < WIDTH
    pair = tokens + 2 * (tl.load(frame) - 1)
    x = tl.load(projected + tl.load(pair) * WIDTH + column, real, 0.0)
    x += tl.load(projected + (SIZE + tl.load(pair + 1)) * WIDTH + column, real, 0.0)
    tl.store(
        out + column, tl.maximum(normalised(x, gain, shift, WIDTH, WIDTH_SPAN, EPS), 0.0), real
    )


@triton.jit
def project(
    inputs: tensor,
    gain: tensor,
    shift: tensor,
    weight: tensor,
    bias: tensor,
    out: tensor,
    WIDTH: constexpr,
    WIDTH_SPAN: constexpr,
    OUTPUTS: constexpr,
    ROWS: constexpr,
    EPS: constexpr,
    RELU: constexpr,
) -> None:
    """A block of rows of a linear layer: after a norm if EPS is set, else added to the residual."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, WIDTH_SPAN)
    rows, columns = row < OUTPUTS, column < WIDTH
    cells = weight + row[:, None] * WIDTH + column[None, :]
    matrix = tl.load(cells, rows[:, None] & columns[None, :], 0.0).to(tl.float32)
    x = tl.load(inputs + column, columns, 0.0)
    y = tl.load(bias + row, rows, 0.0)
    if EPS > 0:
        x = normalised(x, gain, shift, WIDTH, WIDTH_SPAN, EPS)
    else:
        y += tl.load(out + row, rows, 0.0)
    y += tl.sum(matrix * x[None, :], 1)
    if RELU:
        y = tl.maximum(y, 0.0)
    # Several warps may hold one row, and all must have read `out` before one writes it.
    tl.debug_barrier()
    tl.store(out + row, y, rows)


@triton.jit
def attend(
    projections: tensor,
    biases: tensor,
    table: tensor,
    keys: tensor,
    values: tensor,
    position: tensor,
    frame: tensor,
    prefix_length: tensor,
    sums: tensor,
    totals: tensor,
    HEADS: constexpr,
    HEAD: constexpr,
    HEAD_SPAN: constexpr,
    PREFIX: constexpr,
    BLOCK: constexpr,
    BLOCKS: constexpr,
    PROMPT: constexpr,
    PADDING: constexpr,
    KEYS: constexpr,
    SCALE: constexpr,
) -> None:
    """One head over KEYS rows of the cache, leaving the softmax's parts for `merge`.

    This is `Layout.view` for a single causal query. The block that holds the new row writes it.
    """
    head, part = tl.program_id(0), tl.program_id(1)
    capacity = PREFIX + BLOCKS * BLOCK
    row = part * KEYS + tl.arange(0, KEYS)
    chunk = tl.load(position).to(tl.int32)
    offset = PROMPT - 1 + tl.load(frame).to(tl.int32)
    ring = tl.maximum(row - PREFIX, 0)
    age = (chunk + BLOCKS - ring // BLOCK) % BLOCKS
    in_ring = age * BLOCK + offset - ring % BLOCK
    in_prefix = tl.minimum(chunk, BLOCKS - 1) * BLOCK + offset + PREFIX - row
    distance = tl.where(row < PREFIX, in_prefix, in_ring)
    written = (row < capacity) & (in_ring >= 0) & ((chunk - age) * BLOCK + ring % BLOCK >= PADDING)
    visible = tl.where(row < PREFIX, PREFIX - row <= tl.load(prefix_length), written)

    column = tl.arange(0, HEAD_SPAN)[None, :]
    columns = column < HEAD
    own = head * HEAD + column
    query = tl.load(projections + own, columns, 0.0)
    new_key = tl.load(projections + HEADS * HEAD + own, columns, 0.0).to(tl.float16)
    new_value = tl.load(projections + 2 * HEADS * HEAD + own, columns, 0.0).to(tl.float16)
    cells = (head * capacity + row[:, None]) * HEAD + column
    seen = visible[:, None] & columns
    is_new = seen & (distance[:, None] == 0)
    key = tl.where(is_new, new_key, tl.load(keys + cells, seen, 0.0))
    value = tl.where(is_new, new_value, tl.load(values + cells, seen, 0.0))
    tl.store(keys + cells, key, is_new)
    tl.store(values + cells, value, is_new)

    by_distance = tl.load(table + (head * capacity + distance[:, None]) * HEAD + column, seen, 0.0)
    content_query = (query + tl.load(biases + own, columns, 0.0)) * SCALE
    position_query = query + tl.load(biases + HEADS * HEAD + own, columns, 0.0)
    products = content_query * key.to(tl.float32) + position_query * by_distance.to(tl.float32)
    score = tl.where(visible, tl.sum(products, 1), UNSEEN)
    best = tl.max(score)
    weight = tl.where(visible, tl.exp(score - best), 0.0)
    slot = head * tl.num_programs(1) + part
    weighted = tl.sum(weight[:, None] * value.to(tl.float32), 0)
    tl.store(sums + slot * HEAD + column, weighted[None, :], columns)
    tl.store(totals + 2 * slot, best)
    tl.store(totals + 2 * slot + 1, tl.sum(weight))


@triton.jit
def merge(
    sums: tensor,
    totals: tensor,
    out: tensor,
    HEAD: constexpr,
    HEAD_SPAN: constexpr,
    PARTS: constexpr,
    PARTS_SPAN: constexpr,
) -> None:
    """Finishes one head's softmax."""
    head, part, column = tl.program_id(0), tl.arange(0, PARTS_SPAN), tl.arange(0, HEAD_SPAN)
    parts, columns, slot = part < PARTS, column < HEAD, head * PARTS + part
    best = tl.load(totals + 2 * slot, parts, UNSEEN)
    weight = tl.exp(best - tl.max(best))
    total = tl.sum(weight * tl.load(totals + 2 * slot + 1, parts, 0.0))
    cells = sums + slot[:, None] * HEAD + column[None, :]
    partial = tl.load(cells, parts[:, None] & columns[None, :], 0.0)
    tl.store(out + head * HEAD + column, tl.sum(partial * weight[:, None], 0) / total, columns)


@triton.jit
def sample(
    logits: tensor,
    uniform: tensor,
    top_k: tensor,
    tokens: tensor,
    frame: tensor,
    SIZE: constexpr,
    SIZE_SPAN: constexpr,
    MOST: constexpr,
    MOST_SPAN: constexpr,
) -> None:
    """Draws a frame's two tokens as `model.sampling.sample` does, and moves to the next frame."""
    book, token = tl.arange(0, 2), tl.arange(0, SIZE_SPAN)[None, :]
    rank = tl.arange(0, MOST_SPAN)[None, :]
    now, last = tl.load(frame), tl.maximum(tl.load(top_k).to(tl.int32) - 1, 0)
    x = tl.load(logits + book[:, None] * SIZE + token, token < SIZE, UNSEEN)
    best = tl.full((2, MOST_SPAN), UNSEEN, tl.float32)
    ranked = tl.zeros((2, MOST_SPAN), tl.int32)
    for place in range(MOST):
        value, index = tl.max(x, 1, return_indices=True)
        best = tl.where(rank == place, value[:, None], best)
        ranked = tl.where(rank == place, index[:, None], ranked)
        x = tl.where(token == index[:, None], UNSEEN, x)
    weight = tl.where(rank <= last, tl.exp(best - tl.max(best, 1)[:, None]), 0.0)
    threshold = tl.load(uniform + 2 * now + book) * tl.sum(weight, 1)
    passed = (tl.cumsum(weight, 1) <= threshold[:, None]).to(tl.int32)
    chosen = tl.minimum(tl.sum(passed, 1), last)
    drawn = tl.sum(tl.where(rank == chosen[:, None], ranked, 0), 1)
    tl.store(tokens + 2 * now + book, drawn.to(tl.int64))
    tl.debug_barrier()  # every warp has read the frame
    tl.store(frame, now + 1)
