"""The Triton kernels for one SELM decode step. Weights and caches are FP16; arithmetic is FP32.

Arguments in capitals are fixed at compile time, and `X_SPAN` is `X` rounded up to a power of two.
Bundles store those names and the kernels' names, and `build-engines` compiles from them.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

MASKED = tl.constexpr(-1e30)


@triton.jit
def normalised(
    x: tensor, gain: tensor, shift: tensor, WIDTH: constexpr, SPAN: constexpr, EPS: constexpr
) -> tensor:
    """Return the LayerNorm of `x` [SPAN], of which the first WIDTH values are real."""
    column = tl.arange(0, SPAN)
    in_range = column < WIDTH
    x = tl.where(in_range, x - tl.sum(x) / WIDTH, 0.0)
    x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + EPS)
    return x * tl.load(gain + column, in_range, 0.0) + tl.load(shift + column, in_range, 0.0)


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
    """Embed the previous frame's two tokens into `out` [WIDTH].

    `projected` [2, SIZE, WIDTH] is the codebooks with the input layer's matrix already applied.
    """
    column = tl.arange(0, WIDTH_SPAN)
    in_range = column < WIDTH
    pair = tokens + 2 * (tl.load(frame) - 1)
    x = tl.load(projected + tl.load(pair) * WIDTH + column, in_range, 0.0)
    x += tl.load(projected + (SIZE + tl.load(pair + 1)) * WIDTH + column, in_range, 0.0)
    tl.store(
        out + column, tl.maximum(normalised(x, gain, shift, WIDTH, WIDTH_SPAN, EPS), 0.0), in_range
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
    """Compute ROWS outputs of a linear layer with `weight` [OUTPUTS, WIDTH].

    If EPS is not zero, the input goes through a LayerNorm first. Otherwise the result is added to
    `out`, which is then the residual stream.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, WIDTH_SPAN)
    rows, columns = row < OUTPUTS, column < WIDTH
    addresses = weight + row[:, None] * WIDTH + column[None, :]
    matrix = tl.load(addresses, rows[:, None] & columns[None, :], 0.0).to(tl.float32)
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
    """Attend from one head's query over KEYS rows of its cache [HEADS, capacity, HEAD].

    It leaves a partial softmax for `merge`: the weighted values in `sums` [HEADS, parts, HEAD], and
    the largest score and the sum of weights in `totals` [HEADS, parts, 2].

    Distances and the mask are those of `Layout.attention_mask` for one causal query. The thread
    block whose rows include the new position also stores its key and value.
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
    addresses = (head * capacity + row[:, None]) * HEAD + column
    readable = visible[:, None] & columns
    is_new = readable & (distance[:, None] == 0)
    key = tl.where(is_new, new_key, tl.load(keys + addresses, readable, 0.0))
    value = tl.where(is_new, new_value, tl.load(values + addresses, readable, 0.0))
    tl.store(keys + addresses, key, is_new)
    tl.store(values + addresses, value, is_new)

    by_distance = tl.load(
        table + (head * capacity + distance[:, None]) * HEAD + column, readable, 0.0
    )
    content_query = (query + tl.load(biases + own, columns, 0.0)) * SCALE
    position_query = query + tl.load(biases + HEADS * HEAD + own, columns, 0.0)
    products = content_query * key.to(tl.float32) + position_query * by_distance.to(tl.float32)
    score = tl.where(visible, tl.sum(products, 1), MASKED)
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
    """Combine one head's partial softmaxes from `attend` into its part of `out` [HEADS, HEAD]."""
    head, part, column = tl.program_id(0), tl.arange(0, PARTS_SPAN), tl.arange(0, HEAD_SPAN)
    parts, columns, slot = part < PARTS, column < HEAD, head * PARTS + part
    best = tl.load(totals + 2 * slot, parts, MASKED)
    weight = tl.exp(best - tl.max(best))
    total = tl.sum(weight * tl.load(totals + 2 * slot + 1, parts, 0.0))
    addresses = sums + slot[:, None] * HEAD + column[None, :]
    partial = tl.load(addresses, parts[:, None] & columns[None, :], 0.0)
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
    """Sample a frame's two tokens from `logits` [2, SIZE], and advance `frame`.

    It matches `model.layers.sampling.sample`. MOST is the largest `top_k` allowed.
    """
    book, token = tl.arange(0, 2), tl.arange(0, SIZE_SPAN)[None, :]
    rank = tl.arange(0, MOST_SPAN)[None, :]
    now, last = tl.load(frame), tl.maximum(tl.load(top_k).to(tl.int32) - 1, 0)
    x = tl.load(logits + book[:, None] * SIZE + token, token < SIZE, MASKED)
    best = tl.full((2, MOST_SPAN), MASKED, tl.float32)
    ranked = tl.zeros((2, MOST_SPAN), tl.int32)
    for next_rank in range(MOST):
        value, index = tl.max(x, 1, return_indices=True)
        best = tl.where(rank == next_rank, value[:, None], best)
        ranked = tl.where(rank == next_rank, index[:, None], ranked)
        x = tl.where(token == index[:, None], MASKED, x)
    weight = tl.where(rank <= last, tl.exp(best - tl.max(best, 1)[:, None]), 0.0)
    threshold = tl.load(uniform + 2 * now + book) * tl.sum(weight, 1)
    passed = (tl.cumsum(weight, 1) <= threshold[:, None]).to(tl.int32)
    chosen = tl.minimum(tl.sum(passed, 1), last)
    drawn = tl.sum(tl.where(rank == chosen[:, None], ranked, 0), 1)
    tl.store(tokens + 2 * now + book, drawn.to(tl.int64))
    tl.debug_barrier()  # every warp has read the frame
    tl.store(frame, now + 1)
