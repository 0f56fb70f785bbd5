"""Triton kernels for attention with relative positions, over a ring KV cache.

`keys` and `values` are [slots, HEADS, PREFIX + RING, HEAD], `table` is [HEADS, DISTANCES, HEAD]
with distance 0 at ZERO, and `biases` holds the content and position biases, [2, HEADS, HEAD].

To fill the card, the keys are split into parts of `tiles` times KEYS. Each part leaves its own
softmax in `partial` [rows, parts, HEADS, HEAD], and the logarithm of that softmax's denominator in
`log_sums` [rows, parts, HEADS].
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from streamtse.kernels.triton.common import (
    ACTIVE,
    FIELDS,
    MASKED,
    ROTATION,
    START,
    begin,
    cache_row,
    is_real,
    prefetch,
    standardised,
    wait,
)
from streamtse.kernels.triton.linear import tile_product


@triton.jit
def project_heads(
    x: tensor,
    gain: tensor,
    shift: tensor,
    weight: tensor,
    bias: tensor,
    queries: tensor,
    keys: tensor,
    values: tensor,
    window: tensor,
    count: tensor,
    total: tensor,
    HEADS: constexpr,
    HEAD: constexpr,
    PREFIX: constexpr,
    RING: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
    EPS: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Project a tile of `x` [total, width] to `queries` [total, width] or into the KV cache."""
    begin(OVERLAP)
    WIDTH: constexpr = HEADS * HEAD
    column, kind = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(2)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    rows, columns = row < total, column[None, :] < WIDTH
    weight += kind * WIDTH * WIDTH
    if tl.program_id(1) == 0:
        first_weight = tl.program_id(0) * COLUMNS * WIDTH
        prefetch(weight, first_weight, COLUMNS * WIDTH, WIDTH * WIDTH, OVERLAP)
    biases = tl.load(bias + kind * WIDTH + column[None, :], columns, 0.0)
    wait(OVERLAP)
    slot = row // count
    position = tl.load(window + slot * FIELDS + START, rows, 0) + row % count
    rotation = tl.load(window + slot * FIELDS + ROTATION, rows, 0)
    y = tile_product(x + row * WIDTH, rows, gain, shift, weight, column, WIDTH, WIDTH, DEPTH, EPS)
    y = (y + biases.to(tl.float32)).to(tl.float16)
    head = slot.to(tl.int64) * HEADS + column[None, :] // HEAD
    cached = head * (PREFIX + RING) + cache_row(position, rotation, PREFIX, RING)
    cached = cached * HEAD + column[None, :] % HEAD
    if kind == 0:
        tl.store(queries + row * WIDTH + column[None, :], y, rows & columns)
    elif kind == 1:
        tl.store(keys + cached, y, rows & columns)
    else:
        tl.store(values + cached, y, rows & columns)


@triton.jit
def attend(
    queries: tensor,
    biases: tensor,
    table: tensor,
    keys: tensor,
    values: tensor,
    window: tensor,
    partial: tensor,
    log_sums: tensor,
    count: tensor,
    bidirectional: tensor,
    parts: tensor,
    tiles: tensor,
    HEADS: constexpr,
    HEAD: constexpr,
    HEAD_SPAN: constexpr,
    PREFIX: constexpr,
    RING: constexpr,
    DISTANCES: constexpr,
    ZERO: constexpr,
    REACH: constexpr,
    QUERIES: constexpr,
    KEYS: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Attend from QUERIES of a slot's `count` queries, in one head, over one part of the keys.

    Attention is causal, except that every query sees the pass's first `bidirectional` positions.
    Unless REACH is 0, it sees only that many of the latest. With no `table`, positions add nothing.
    """
    begin(OVERLAP)
    part, first_query = tl.program_id(0) % parts, tl.program_id(0) // parts * QUERIES
    head, slot = tl.program_id(1), tl.program_id(2)
    index, column = tl.arange(0, QUERIES), tl.arange(0, HEAD_SPAN)[None, :]
    query, columns = first_query + index, column < HEAD
    in_range = (query[:, None] < count) & columns
    content_bias, position_bias = 0.0, 0.0
    if table is not None:
        content_bias = tl.load(biases + head * HEAD + column, columns, 0.0)
        position_bias = tl.load(biases + (HEADS + head) * HEAD + column, columns, 0.0)
        table += head * DISTANCES * HEAD
    cache = (slot.to(tl.int64) * HEADS + head) * (PREFIX + RING) * HEAD
    window += slot * FIELDS
    wait(OVERLAP)
    row = slot * count + query
    plain = tl.load(queries + (row[:, None] * HEADS + head) * HEAD + column, in_range, 0.0)
    content = ((plain.to(tl.float32) + content_bias) * HEAD**-0.5).to(tl.float16)
    relative = (plain.to(tl.float32) + position_bias).to(tl.float16)
    start, rotation = tl.load(window + START), tl.load(window + ROTATION)
    end = start + tl.maximum(bidirectional, tl.minimum(first_query + QUERIES, count))
    end = tl.minimum(end * tl.load(window + ACTIVE), (part + 1) * tiles * KEYS)
    last_visible = start + tl.maximum(query, bidirectional - 1)[:, None]
    # A tile's distances span under 2 * KEYS values, of which each score picks one.
    skew = index[:, None] - tl.arange(0, KEYS)[None, :] + (KEYS - 1)

    best = tl.full((QUERIES,), MASKED, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    weighted = tl.zeros((QUERIES, HEAD_SPAN), tl.float32)
    for first in range(part * tiles * KEYS, end, KEYS):
        position = first + tl.arange(0, KEYS)
        real = is_real(position, window, PREFIX) & (position < end)
        cached = cache_row(position, rotation, PREFIX, RING)[:, None] * HEAD + column
        key = tl.load(keys + cache + cached, real[:, None] & columns, 0.0)
        value = tl.load(values + cache + cached, real[:, None] & columns, 0.0)
        if table is None:
            score = tl.dot(content, tl.trans(key))
        else:
            step = tl.arange(0, 2 * KEYS)[:, None]
            distance = ZERO + start + first_query - first - (KEYS - 1) + step
            needed = (distance >= 0) & (distance < DISTANCES) & (step < QUERIES + KEYS)
            by_distance = tl.load(table + distance * HEAD + column, needed & columns, 0.0)
            score = tl.gather(tl.dot(relative, tl.trans(by_distance)), skew, 1)
            score += tl.dot(content, tl.trans(key))
        visible = real[None, :] & (position[None, :] <= last_visible)
        if REACH > 0:
            visible &= position[None, :] > last_visible - REACH
        score = tl.where(visible, score, MASKED)
        new_best = tl.maximum(best, tl.max(score, 1))
        weight = tl.where(visible, tl.exp(score - new_best[:, None]), 0.0)
        decay = tl.exp(best - new_best)
        total = total * decay + tl.sum(weight, 1)
        weighted = tl.dot(weight.to(tl.float16), value, weighted * decay[:, None])
        best = new_best
    total = tl.where(total == 0, 1.0, total)
    result = (row * parts + part) * HEADS + head
    tl.store(partial + result[:, None] * HEAD + column, weighted / total[:, None], in_range)
    tl.store(log_sums + result, best + tl.log(total), query < count)


@triton.jit
def head_weights(
    weight: tensor,
    bias: tensor,
    head: tensor,
    WIDTH: constexpr,
    WIDTH_SPAN: constexpr,
    HEAD: constexpr,
    HEAD_SPAN: constexpr,
) -> tuple[tensor, tensor]:
    """Load the weights and biases of one of the 3 * HEADS heads of the query, key and value."""
    if weight is None:
        return 0.0, 0.0
    else:  # noqa: RET505 - Triton compiles what follows a return
        column, index = tl.arange(0, HEAD_SPAN), tl.arange(0, WIDTH_SPAN)[None, :]
        in_range = (column[:, None] < HEAD) & (index < WIDTH)
        matrix = tl.load(weight + (head * HEAD + column[:, None]) * WIDTH + index, in_range, 0.0)
        return matrix, tl.load(bias + head * HEAD + column, column < HEAD, 0.0)


@triton.jit
def head_vector(
    x: tensor,
    gain: tensor,
    shift: tensor,
    matrix: tensor,
    bias: tensor,
    head: tensor,
    WIDTH: constexpr,
    WIDTH_SPAN: constexpr,
    HEAD: constexpr,
    HEAD_SPAN: constexpr,
    EPS: constexpr,
) -> tensor:
    """Return that head's vector [1, HEAD_SPAN]. With no `gain`, `x` already holds it."""
    slot = tl.program_id(2)
    if gain is None:
        column = tl.arange(0, HEAD_SPAN)[None, :]
        return tl.load(x + slot * 3 * WIDTH + head * HEAD + column, column < HEAD, 0.0)
    else:  # noqa: RET505
        index = tl.arange(0, WIDTH_SPAN)[None, :]
        inputs = index < WIDTH
        vector = tl.load(x + slot * WIDTH + index, inputs, 0.0)
        gains, shifts = tl.load(gain + index, inputs, 0.0), tl.load(shift + index, inputs, 0.0)
        vector = standardised(vector, inputs, WIDTH, EPS) * gains + shifts
        return (tl.sum(matrix.to(tl.float32) * vector, 1) + bias.to(tl.float32))[None, :]


@triton.jit
def earlier_keys(
    table: tensor,
    keys: tensor,
    values: tensor,
    window: tensor,
    first: tensor,
    HEAD: constexpr,
    HEAD_SPAN: constexpr,
    PREFIX: constexpr,
    RING: constexpr,
    KEYS: constexpr,
) -> tuple[tensor, tensor, tensor, tensor]:
    """Load KEYS positions before a step's own: their mask, keys, values and position keys."""
    position, column = first + tl.arange(0, KEYS), tl.arange(0, HEAD_SPAN)[None, :]
    start = tl.load(window + START) * tl.load(window + ACTIVE)
    visible = is_real(position, window, PREFIX) & (position < start)
    row = cache_row(position, tl.load(window + ROTATION), PREFIX, RING)
    readable = visible[:, None] & (column < HEAD)
    key = tl.load(keys + row[:, None] * HEAD + column, readable, 0.0)
    value = tl.load(values + row[:, None] * HEAD + column, readable, 0.0)
    by_distance = tl.load(table + (start - position[:, None]) * HEAD + column, readable, 0.0)
    return visible, key, value, by_distance


@triton.jit
def weigh(
    content: tensor,
    relative: tensor,
    visible: tensor,
    key: tensor,
    value: tensor,
    by_distance: tensor,
    best: tensor,
) -> tuple[tensor, tensor, tensor]:
    """Return one query's largest score so far, and this tile's sums of weights and of values."""
    products = content * key.to(tl.float32) + relative * by_distance.to(tl.float32)
    score = tl.where(visible, tl.sum(products, 1), MASKED)
    best = tl.maximum(best, tl.max(score, 0))
    weight = tl.where(visible, tl.exp(score - best), 0.0)
    return best, tl.sum(weight, 0), tl.sum(weight[:, None] * value.to(tl.float32), 0)[None, :]


@triton.jit
def attend_step(
    x: tensor,
    gain: tensor,
    shift: tensor,
    weight: tensor,
    bias: tensor,
    biases: tensor,
    table: tensor,
    keys: tensor,
    values: tensor,
    window: tensor,
    partial: tensor,
    log_sums: tensor,
    tiles: tensor,
    HEADS: constexpr,
    HEAD: constexpr,
    HEAD_SPAN: constexpr,
    WIDTH_SPAN: constexpr,
    PREFIX: constexpr,
    RING: constexpr,
    DISTANCES: constexpr,
    ZERO: constexpr,
    KEYS: constexpr,
    EPS: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Attend from a decode step's one query, in one head, over one part of the keys.

    Given a `weight`, `x` [slots, width] is the residual stream, and each thread block projects the
    query itself, which saves a launch. Otherwise `x` holds the projections, [slots, 3 * width].

    The last part is the step's own position. It takes two thread blocks: one for its key, and one
    for its value. The window and the earlier keys are read before the wait, so a step's first
    launch of this kernel must not overlap the one before it.
    """
    begin(OVERLAP)
    WIDTH: constexpr = HEADS * HEAD
    part, head, slot = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    parts, column = tl.num_programs(0) - 1, tl.arange(0, HEAD_SPAN)[None, :]
    columns = column < HEAD
    cache = (slot.to(tl.int64) * HEADS + head) * (PREFIX + RING) * HEAD
    keys, values, window = keys + cache, values + cache, window + slot * FIELDS
    table += (head * DISTANCES + ZERO) * HEAD
    result = (slot * parts + tl.minimum(part, parts - 1)) * HEADS + head
    own = tl.where(part == parts, 2 * HEADS + head, head)
    matrix, offset = head_weights(weight, bias, own, WIDTH, WIDTH_SPAN, HEAD, HEAD_SPAN)
    content_bias = tl.load(biases + head * HEAD + column, columns, 0.0)
    position_bias = tl.load(biases + (HEADS + head) * HEAD + column, columns, 0.0)
    start = tl.load(window + START)
    new = cache_row(start, tl.load(window + ROTATION), PREFIX, RING) * HEAD + column

    if part < parts - 1:
        first = part * tiles * KEYS
        visible, key, value, by_distance = earlier_keys(
            table, keys, values, window, first, HEAD, HEAD_SPAN, PREFIX, RING, KEYS
        )
        end = tl.minimum(first + tiles * KEYS, start * tl.load(window + ACTIVE))
        wait(OVERLAP)
        query = head_vector(
            x, gain, shift, matrix, offset, own, WIDTH, WIDTH_SPAN, HEAD, HEAD_SPAN, EPS
        )
        content, relative = (query + content_bias) * HEAD**-0.5, query + position_bias
        best = tl.full((), MASKED, tl.float32)
        best, total, weighted = weigh(content, relative, visible, key, value, by_distance, best)
        for later in range(first + KEYS, end, KEYS):
            visible, key, value, by_distance = earlier_keys(
                table, keys, values, window, later, HEAD, HEAD_SPAN, PREFIX, RING, KEYS
            )
            new_best, more, added = weigh(content, relative, visible, key, value, by_distance, best)
            decay = tl.exp(best - new_best)
            best, total, weighted = new_best, total * decay + more, weighted * decay + added
        total = tl.where(total == 0, 1.0, total)
        tl.store(partial + result * HEAD + column, weighted / total, columns)
        tl.store(log_sums + result, best + tl.log(total))
    elif part == parts - 1:
        other = HEADS + head
        key_matrix, key_bias = head_weights(weight, bias, other, WIDTH, WIDTH_SPAN, HEAD, HEAD_SPAN)
        at_zero = tl.load(table + column, columns, 0.0)
        wait(OVERLAP)
        query = head_vector(
            x, gain, shift, matrix, offset, own, WIDTH, WIDTH_SPAN, HEAD, HEAD_SPAN, EPS
        )
        new_key = head_vector(
            x, gain, shift, key_matrix, key_bias, other, WIDTH, WIDTH_SPAN, HEAD, HEAD_SPAN, EPS
        )
        tl.store(keys + new, new_key, columns)
        products = (query + content_bias) * HEAD**-0.5 * new_key
        products += (query + position_bias) * at_zero.to(tl.float32)
        tl.store(log_sums + result, tl.sum(tl.sum(products, 1), 0))
    else:
        wait(OVERLAP)
        new_value = head_vector(
            x, gain, shift, matrix, offset, own, WIDTH, WIDTH_SPAN, HEAD, HEAD_SPAN, EPS
        )
        tl.store(values + new, new_value, columns)
        tl.store(partial + result * HEAD + column, new_value, columns)


@triton.jit
def merged(
    partial: tensor,
    log_sums: tensor,
    row: tensor,
    parts: tensor,
    head: tensor,
    PARTS_SPAN: constexpr,
    HEADS: constexpr,
    HEAD: constexpr,
    HEAD_SPAN: constexpr,
) -> tensor:
    """Combine the parts of a row's softmax for the heads `head`, giving [heads, HEAD_SPAN]."""
    part, column = tl.arange(0, PARTS_SPAN)[None, :], tl.arange(0, HEAD_SPAN)[None, None, :]
    result = (row * parts + part) * HEADS + head[:, None]
    in_range = (part < parts) & (head[:, None] < HEADS)
    readable = in_range[:, :, None] & (column < HEAD)
    vectors = tl.load(partial + result[:, :, None] * HEAD + column, readable, 0.0)
    log_sum = tl.load(log_sums + result, in_range, MASKED)
    weight = tl.exp(log_sum - tl.max(log_sum, 1)[:, None])
    return tl.sum(vectors.to(tl.float32) * weight[:, :, None], 1) / tl.sum(weight, 1)[:, None]


@triton.jit
def merge(
    partial: tensor,
    log_sums: tensor,
    out: tensor,
    parts: tensor,
    PARTS_SPAN: constexpr,
    HEADS: constexpr,
    HEAD: constexpr,
    HEAD_SPAN: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Combine the parts of one row and head, into `out` [rows, HEADS, HEAD]."""
    begin(OVERLAP)
    row, head = tl.program_id(0), tl.program_id(1) + tl.arange(0, 1)
    column = tl.arange(0, HEAD_SPAN)[None, :]
    wait(OVERLAP)
    y = merged(partial, log_sums, row, parts, head, PARTS_SPAN, HEADS, HEAD, HEAD_SPAN)
    tl.store(out + (row * HEADS + head[:, None]) * HEAD + column, y, column < HEAD)


@triton.jit
def merge_project(
    partial: tensor,
    log_sums: tensor,
    weight: tensor,
    bias: tensor,
    out: tensor,
    parts: tensor,
    PARTS_SPAN: constexpr,
    HEADS: constexpr,
    HEADS_SPAN: constexpr,
    HEAD: constexpr,
    HEAD_SPAN: constexpr,
    COLUMNS: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Combine one row's parts, and add COLUMNS outputs of their projection to `out`."""
    begin(OVERLAP)
    WIDTH: constexpr = HEADS * HEAD
    column, row = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1)
    head, index = tl.arange(0, HEADS_SPAN), tl.arange(0, HEAD_SPAN)[None, None, :]
    columns = column < WIDTH
    in_range = (head[:, None, None] < HEADS) & columns[None, :, None] & (index < HEAD)
    addresses = weight + head[:, None, None] * HEAD + column[None, :, None] * WIDTH + index
    matrix = tl.load(addresses, in_range, 0.0)
    y = tl.load(bias + column, columns, 0.0)
    wait(OVERLAP)
    y = y.to(tl.float32) + tl.load(out + row * WIDTH + column, columns, 0.0)
    x = merged(partial, log_sums, row, parts, head, PARTS_SPAN, HEADS, HEAD, HEAD_SPAN)
    y += tl.sum(tl.sum(matrix.to(tl.float32) * x[:, None, :], 2), 0)
    tl.debug_barrier()  # several warps may hold one value, and all must read before one writes
    tl.store(out + row * WIDTH + column, y, columns)
