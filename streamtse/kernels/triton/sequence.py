"""Triton kernels for the rest of a stack: its input, its convolution module, and sampling."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from streamtse.kernels.triton.common import (
    ACTIVE,
    FIELDS,
    MASKED,
    PREFIX_START,
    RING_START,
    ROTATION,
    START,
    activated,
    begin,
    cache_row,
    standardised,
    wait,
)


@triton.jit
def of_slot(numbers: tensor, slot: tensor, DEFAULT: constexpr) -> tensor:
    """Return a slot's integer from `numbers` [slots], or DEFAULT if that is None."""
    if numbers is None:
        return tl.full((), DEFAULT, tl.int32)
    else:  # noqa: RET505 - Triton compiles what follows a return
        return tl.load(numbers + slot).to(tl.int32)


@triton.jit
def write_window(
    window: tensor,
    chunk: tensor,
    offset: tensor,
    prefix_length: tensor,
    is_active: tensor,
    PREFIX: constexpr,
    BLOCK: constexpr,
    BLOCKS: constexpr,
    PADDING: constexpr,
) -> None:
    """Write the window of `Layout.attention_mask`, for a pass from `offset` in its block."""
    oldest = tl.maximum(chunk - (BLOCKS - 1), 0)
    tl.store(window + START, PREFIX + (chunk - oldest) * BLOCK + offset)
    tl.store(window + PREFIX_START, PREFIX - prefix_length)
    tl.store(window + RING_START, PREFIX + tl.maximum(PADDING - oldest * BLOCK, 0))
    tl.store(window + ROTATION, oldest % BLOCKS * BLOCK)
    tl.store(window + ACTIVE, tl.minimum(is_active, 1))


@triton.jit
def embed(
    x: tensor,
    tokens: tensor,
    gain: tensor,
    shift: tensor,
    out: tensor,
    window: tensor,
    chunks: tensor,
    frames: tensor,
    lengths: tensor,
    prefix_lengths: tensor,
    active: tensor,
    offset: tensor,
    FRAMES: constexpr,
    BOOKS: constexpr,
    SIZE: constexpr,
    WIDTH: constexpr,
    WIDTH_SPAN: constexpr,
    EPS: constexpr,
    ACTIVATION: constexpr,
    PREFIX: constexpr,
    BLOCK: constexpr,
    BLOCKS: constexpr,
    PADDING: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Finish one position's input layer into `out`, and write its slot's attention `window`.

    `x` is the input layer's product, [slots, positions, WIDTH]. Given `tokens` [slots, FRAMES,
    BOOKS], it is instead that product for each token, [BOOKS, SIZE, WIDTH], and the input is the
    previous frame. The pass starts in its block at `offset`, plus the slot's frame and length.
    """
    begin(OVERLAP)
    slot, column = tl.program_id(1), tl.arange(0, WIDTH_SPAN)[None, :]
    row, columns = slot * tl.num_programs(0) + tl.program_id(0), column < WIDTH
    gains, shifts = tl.load(gain + column, columns, 0.0), tl.load(shift + column, columns, 0.0)
    wait(OVERLAP)
    frame, chunk = of_slot(frames, slot, 0), of_slot(chunks, slot, 0)
    offset = tl.maximum(offset + frame + of_slot(lengths, slot, 0), 0)
    prefix_length, is_active = of_slot(prefix_lengths, slot, 0), of_slot(active, slot, 1)
    if tokens is None:
        y = tl.load(x + row * WIDTH + column, columns, 0.0)
    else:
        y = tl.zeros((1, WIDTH_SPAN), tl.float32)
        for book in tl.static_range(BOOKS):
            token = tl.load(tokens + (slot * FRAMES + tl.maximum(frame - 1, 0)) * BOOKS + book)
            token = tl.minimum(token, SIZE - 1)  # an end token has no embedding
            y += tl.load(x + (book * SIZE + token) * WIDTH + column, columns, 0.0)
    y = activated(standardised(y, columns, WIDTH, EPS) * gains + shifts, ACTIVATION)
    tl.store(out + row * WIDTH + column, y * WIDTH**0.5, columns)
    if tl.program_id(0) == 0:
        own = window + slot * FIELDS
        write_window(own, chunk, offset, prefix_length, is_active, PREFIX, BLOCK, BLOCKS, PADDING)


@triton.jit
def begin_rotary(
    x: tensor,
    out: tensor,
    window: tensor,
    chunks: tensor,
    active: tensor,
    WIDTH: constexpr,
    WIDTH_SPAN: constexpr,
    BLOCK: constexpr,
    BLOCKS: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Copy one position of `x` [slots, BLOCK, WIDTH] to `out`, and write its slot's `window`."""
    begin(OVERLAP)
    slot, column = tl.program_id(1), tl.arange(0, WIDTH_SPAN)
    place = (slot * BLOCK + tl.program_id(0)) * WIDTH + column
    wait(OVERLAP)
    tl.store(out + place, tl.load(x + place, column < WIDTH), column < WIDTH)
    if tl.program_id(0) == 0:
        chunk, is_active = of_slot(chunks, slot, 0), of_slot(active, slot, 1)
        write_window(window + slot * FIELDS, chunk, 0, 0, is_active, 0, BLOCK, BLOCKS, 0)


@triton.jit
def rotate(
    x: tensor,
    rotation: tensor,
    queries: tensor,
    keys: tensor,
    values: tensor,
    window: tensor,
    HEADS: constexpr,
    HEAD: constexpr,
    PREFIX: constexpr,
    RING: constexpr,
    WIDTH_SPAN: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Rotate one position's query and key, from `x` [slots, positions, 3 * width], and store them.

    `rotation` is [slots, positions, HEAD]: cosines, and then sines.
    """
    begin(OVERLAP)
    WIDTH: constexpr = HEADS * HEAD
    HALF: constexpr = HEAD // 2
    slot, column = tl.program_id(1), tl.arange(0, WIDTH_SPAN)
    row, columns = slot * tl.num_programs(0) + tl.program_id(0), column < WIDTH
    is_first = column % HEAD < HALF
    own = x + row * 3 * WIDTH + column
    partner = own + tl.where(is_first, HALF, -HALF)
    wait(OVERLAP)
    cosine = tl.load(rotation + row * HEAD + column % HALF)
    sine = tl.load(rotation + row * HEAD + HALF + column % HALF) * tl.where(is_first, -1.0, 1.0)
    position = tl.load(window + slot * FIELDS + START) + tl.program_id(0)
    cached = cache_row(position, tl.load(window + slot * FIELDS + ROTATION), PREFIX, RING)
    cached += (slot.to(tl.int64) * HEADS + column // HEAD) * (PREFIX + RING)
    query = tl.load(own, columns) * cosine + tl.load(partner, columns) * sine
    key = tl.load(own + WIDTH, columns) * cosine + tl.load(partner + WIDTH, columns) * sine
    tl.store(queries + row * WIDTH + column, query, columns)
    tl.store(keys + cached * HEAD + column % HEAD, key, columns)
    tl.store(values + cached * HEAD + column % HEAD, tl.load(own + 2 * WIDTH, columns), columns)


@triton.jit
def gated_input(
    x: tensor,
    history: tensor,
    position: tensor,
    first_real: tensor,
    count: tensor,
    channels: tensor,
    WIDTH: constexpr,
    HISTORY: constexpr,
) -> tensor:
    """Return the convolution's input at each `position` [any, 1]. Negative ones are history."""
    new = (position >= first_real) & (position < count) & channels
    value = tl.load(x + position * 2 * WIDTH, new, 0.0)
    gate = tl.load(x + position * 2 * WIDTH + WIDTH, new, 0.0)
    old = tl.load(history + (position + HISTORY) * WIDTH, (position < 0) & channels, 0.0)
    return value * tl.sigmoid(gate) + old


@triton.jit
def depthwise(
    x: tensor,
    weight: tensor,
    bias: tensor,
    history: tensor,
    window: tensor,
    out: tensor,
    count: tensor,
    WIDTH: constexpr,
    HISTORY: constexpr,
    HISTORY_SPAN: constexpr,
    POSITIONS: constexpr,
    CHANNELS: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Gate, convolve and activate CHANNELS of one slot of `x` [slots, count, 2 * WIDTH].

    It writes `out` [slots, count, WIDTH], and updates an active slot's `history`.
    """
    begin(OVERLAP)
    channel, slot = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :], tl.program_id(1)
    channels = channel < WIDTH
    inputs = x + slot * count * 2 * WIDTH + channel
    past = history + slot * HISTORY * WIDTH + channel
    biases = tl.load(bias + channel, channels, 0.0).to(tl.float32)
    window += slot * FIELDS
    wait(OVERLAP)
    first_real = tl.maximum(tl.load(window + RING_START) - tl.load(window + START), 0)
    for first in range(0, count, POSITIONS):
        position = first + tl.arange(0, POSITIONS)[:, None]
        y = tl.zeros((POSITIONS, CHANNELS), tl.float32) + biases
        for tap in range(HISTORY + 1):
            source = position + tap - HISTORY
            values = gated_input(inputs, past, source, first_real, count, channels, WIDTH, HISTORY)
            taps = tl.load(weight + channel * (HISTORY + 1) + tap, channels, 0.0)
            y += values * taps.to(tl.float32)
        addresses = out + (slot * count + position) * WIDTH + channel
        tl.store(addresses, activated(y, "silu"), (position < count) & channels)
    row = tl.arange(0, HISTORY_SPAN)[:, None]
    last = count - HISTORY + row
    kept = gated_input(inputs, past, last, first_real, count, channels, WIDTH, HISTORY)
    tl.debug_barrier()  # every warp has read the old history
    tl.store(past + row * WIDTH, kept, (row < HISTORY * tl.load(window + ACTIVE)) & channels)


@triton.jit
def sample(
    scores: tensor,
    logits: tensor,
    uniform: tensor,
    top_k: tensor,
    may_end: tensor,
    tokens: tensor,
    frames: tensor,
    FIRST: constexpr,
    FRAMES: constexpr,
    BOOKS: constexpr,
    BOOKS_SPAN: constexpr,
    SIZE: constexpr,
    CLASSES: constexpr,
    CLASSES_SPAN: constexpr,
    MOST_SPAN: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Sample one slot's FIRST or next frame from `scores` [slots, BOOKS, CLASSES].

    The first SIZE classes are copied to `logits`. The next is the end token, which is drawn only if
    `may_end` is given and set. `uniform` and `tokens` are [slots, FRAMES, BOOKS], and `frames` is
    advanced. It matches `model.layers.sampling.sample`, except that of logits that are exactly
    equal, only the first can be drawn.
    """
    begin(OVERLAP)
    slot, book = tl.program_id(0), tl.arange(0, BOOKS_SPAN)
    token, rank = tl.arange(0, CLASSES_SPAN)[None, :], tl.arange(0, MOST_SPAN)[None, :]
    books, row = book < BOOKS, slot * BOOKS + book[:, None]
    wait(OVERLAP)
    allowed = SIZE + of_slot(may_end, slot, 0)
    x = tl.load(scores + row * CLASSES + token, books[:, None] & (token < allowed), MASKED)
    tl.store(logits + row * SIZE + token, x, books[:, None] & (token < SIZE))
    frame = tl.full((), 0, tl.int32) if FIRST else of_slot(frames, slot, 0)
    last = tl.maximum(of_slot(top_k, slot, 1) - 1, 0)
    place = (slot * FRAMES + frame) * BOOKS + book
    random = tl.load(uniform + place, books, 0.0)
    largest = tl.max(x, 1)[:, None]
    value, best = largest, tl.where(rank == 0, largest, MASKED)
    for next_rank in range(1, last + 1):
        value = tl.max(tl.where(x < value, x, MASKED), 1)[:, None]
        best = tl.where(rank == next_rank, value, best)
    weight = tl.exp(best - largest)
    passed = tl.cumsum(weight, 1) <= (random * tl.sum(weight, 1))[:, None]
    chosen = tl.minimum(tl.sum(passed.to(tl.int32), 1), last)
    drawn = tl.max(tl.where(rank == chosen[:, None], best, MASKED), 1)
    # NaN logits match nothing, and must still give a token that can be embedded.
    index = tl.min(tl.where(x == drawn[:, None], token, allowed - 1), 1)
    tl.store(tokens + place, index.to(tl.int64), books)
    tl.debug_barrier()  # every warp has read the frame
    tl.store(frames + slot, (frame + 1).to(tl.int64))
