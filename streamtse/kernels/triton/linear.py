"""Triton kernels for linear layers: one for a few rows, and one on tensor cores for many.

Both read `weight` [OUTPUTS, INPUTS]. Given a `gain`, the input goes through a LayerNorm first.
Given a `scale`, the result is multiplied by it. With ADD, it is added to `out`, the residual
stream. Of the `count` positions of each slot in `x` [slots, count, INPUTS], they read `kept`,
from `first` on.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from streamtse.kernels.triton.common import activated, begin, prefetch, standardised, wait


@triton.jit
def store_output(out: tensor, y: tensor, in_range: tensor, ADD: constexpr) -> None:
    """Store `y` at the addresses `out`, or add it to what is there."""
    if ADD:
        y += tl.load(out, in_range, 0.0)
        tl.debug_barrier()  # several warps may hold one value, and all must read before one writes
    tl.store(out, y, in_range)


@triton.jit
def project(
    x: tensor,
    gain: tensor,
    shift: tensor,
    weight: tensor,
    bias: tensor,
    scale: tensor,
    out: tensor,
    count: tensor,
    first: tensor,
    kept: tensor,
    INPUTS: constexpr,
    INPUTS_SPAN: constexpr,
    OUTPUTS: constexpr,
    COLUMNS: constexpr,
    EPS: constexpr,
    ACTIVATION: constexpr,
    ADD: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Compute COLUMNS outputs of one row. All of its weights are loaded before it waits."""
    begin(OVERLAP)
    column, row = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1)
    index = tl.arange(0, INPUTS_SPAN)[None, :]
    columns, inputs = column < OUTPUTS, index < INPUTS
    matrix = tl.load(weight + column[:, None] * INPUTS + index, columns[:, None] & inputs, 0.0)
    y = tl.load(bias + column, columns, 0.0)
    if gain is not None:
        gains, shifts = tl.load(gain + index, inputs, 0.0), tl.load(shift + index, inputs, 0.0)
    x += (row // kept * count + first + row % kept) * INPUTS
    out += row * OUTPUTS
    wait(OVERLAP)
    vector = tl.load(x + index, inputs, 0.0).to(tl.float32)
    if ADD:
        old = tl.load(out + column, columns, 0.0)
    if gain is not None:
        vector = standardised(vector, inputs, INPUTS, EPS) * gains + shifts
    y = activated(y.to(tl.float32) + tl.sum(matrix.to(tl.float32) * vector, 1), ACTIVATION)
    if scale is not None:
        y *= tl.load(scale + column, columns, 0.0)
    if ADD:
        y += old
        tl.debug_barrier()  # as in `store_output`
    tl.store(out + column, y, columns)


@triton.jit
def tile_product(
    x: tensor,
    rows: tensor,
    gain: tensor,
    shift: tensor,
    weight: tensor,
    column: tensor,
    INPUTS: constexpr,
    OUTPUTS: constexpr,
    DEPTH: constexpr,
    EPS: constexpr,
) -> tensor:
    """Multiply the rows that start at `x` [rows, 1] by the weights of the outputs `column`.

    `rows` [rows, 1] masks them, and DEPTH inputs are taken at a time.
    """
    depth = tl.arange(0, DEPTH)[None, :]
    if gain is not None:
        sums = tl.zeros((x.shape[0], DEPTH), tl.float32)
        squares = tl.zeros((x.shape[0], DEPTH), tl.float32)
        for start in range(0, INPUTS, DEPTH):
            values = tl.load(x + start + depth, rows & (start + depth < INPUTS), 0.0)
            sums += values
            squares += values * values
        mean = tl.sum(sums, 1)[:, None] / INPUTS
        variance = tl.maximum(tl.sum(squares, 1)[:, None] / INPUTS - mean * mean, 0.0)
        scale = tl.rsqrt(variance + EPS)
    y = tl.zeros((x.shape[0], column.shape[0]), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        index = start + depth
        inputs = index < INPUTS
        tile = tl.load(x + index, rows & inputs, 0.0)
        if gain is not None:
            tile = (tile - mean) * scale * tl.load(gain + index, inputs, 0.0)
            tile += tl.load(shift + index, inputs, 0.0)
        in_range = (column[:, None] < OUTPUTS) & inputs
        matrix = tl.load(weight + column[:, None] * INPUTS + index, in_range, 0.0)
        y = tl.dot(tile.to(tl.float16), tl.trans(matrix), y)
    return y


@triton.jit
def multiply(
    x: tensor,
    gain: tensor,
    shift: tensor,
    weight: tensor,
    bias: tensor,
    scale: tensor,
    out: tensor,
    count: tensor,
    first: tensor,
    kept: tensor,
    total: tensor,
    INPUTS: constexpr,
    OUTPUTS: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
    EPS: constexpr,
    ACTIVATION: constexpr,
    ADD: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Compute a tile of ROWS by COLUMNS of `out` [total, OUTPUTS]."""
    begin(OVERLAP)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    rows, columns = row < total, column[None, :] < OUTPUTS
    if tl.program_id(1) == 0:
        first_weight = tl.program_id(0) * COLUMNS * INPUTS
        prefetch(weight, first_weight, COLUMNS * INPUTS, OUTPUTS * INPUTS, OVERLAP)
    biases = tl.load(bias + column[None, :], columns, 0.0)
    starts = x + (row // kept * count + first + row % kept) * INPUTS
    wait(OVERLAP)
    y = tile_product(starts, rows, gain, shift, weight, column, INPUTS, OUTPUTS, DEPTH, EPS)
    y = activated(y + biases.to(tl.float32), ACTIVATION)
    if scale is not None:
        y *= tl.load(scale + column[None, :], columns, 0.0)
    store_output(out + row * OUTPUTS + column[None, :], y, rows & columns, ADD)
