"""The kernels' arithmetic: quantised matrix products, LayerNorm and activation functions."""

from typing import NamedTuple

import numpy as np
from numpy import float32

from streamtse.kernels import cpu as fused
from streamtse.kernels.cpu import HEADER_BYTES, TILE
from streamtse.kernels.cpu.primitives import Pointer, at, greater, inner, view
from streamtse.kernels.cpu.tile import MAX_ROWS, tile_product

tiles_for, record_parts = inner(fused.tiles_for), inner(fused.record_parts)
SMALLEST = float32(1e-30)  # avoids dividing by zero when the input is all zeros
PAIR_BYTES = 2 * TILE
PREFETCH_BYTES = 4_096
# Adding this to a float rounds it to an integer, which is left in the sum's lowest bits.
ROUNDING = float32(1.5 * 2**23)


class Matrix(NamedTuple):
    """A quantised linear layer in fused.bin. The first four fields are its header."""

    inputs: int
    outputs: int
    weight_bytes: int  # 1 for INT8, 2 for INT16
    limit: int  # the largest quantised activation at which no 32-bit sum can overflow
    scales: Pointer  # [outputs]
    biases: Pointer  # [outputs]
    weights: Pointer  # [tiles, pairs of inputs, TILE, 2]


@inner
def matrix_at(memory: Pointer, offset: int) -> Matrix:
    """Read the matrix that starts `offset` bytes into fused.bin."""
    header = view(at(memory, offset), np.int64)
    scales, columns = view(at(memory, offset + HEADER_BYTES), float32), tiles_for(header[1]) * TILE
    weights = view(at(scales, 2 * columns), np.int8)
    return Matrix(header[0], header[1], header[2], header[3], scales, at(scales, columns), weights)


@inner
def row_group(rows: int, group: int) -> tuple[int, int]:
    """Return the first row and the row count of one of the `row_groups(rows)` even groups."""
    groups = row_groups(rows)
    first = rows * group // groups
    return first, rows * (group + 1) // groups - first


@inner
def row_groups(rows: int) -> int:
    """Return the number of groups needed, as `tile_product` takes MAX_ROWS rows at most."""
    return (rows + MAX_ROWS - 1) // MAX_ROWS


@inner
def product(
    x: Pointer,
    x_stride: int,
    row_scales: Pointer,
    rows: int,
    matrix: Matrix,
    first_tile: int,
    end_tile: int,
    out: Pointer,
    out_stride: int,
) -> None:
    """Apply a range of a matrix's tiles, with their biases, to INT16 rows `x` [rows, inputs].

    `row_scales` [rows] dequantises `x`. The FP32 result [rows, tiles * TILE] goes to `out`, whose
    first column is the first output of `first_tile`. Strides are in elements.
    """
    pairs, groups = (matrix.inputs + 1) // 2, row_groups(rows)
    tile_bytes = pairs * PAIR_BYTES * matrix.weight_bytes
    # A single group is bound by memory, and prefetches a fixed distance ahead. With several groups,
    # each prefetches a share of the next tile while it computes.
    lead = PREFETCH_BYTES if groups == 1 else tile_bytes
    step = (PAIR_BYTES * matrix.weight_bytes + groups - 1) // groups
    for tile in range(first_tile, end_tile):
        weights = at(matrix.weights, tile * tile_bytes)
        scales, biases = at(matrix.scales, tile * TILE), at(matrix.biases, tile * TILE)
        for group in range(groups):
            row, count = row_group(rows, group)
            multiply(
                count,
                at(x, row * x_stride),
                x_stride,
                at(row_scales, row),
                weights,
                matrix.weight_bytes,
                pairs,
                at(weights, lead + group * step * pairs),
                step,
                scales,
                biases,
                0,
                at(out, row * out_stride + (tile - first_tile) * TILE),
                out_stride,
            )


@inner
def multiply(
    rows: int,
    x: Pointer,
    x_stride: int,
    row_scales: Pointer,
    weights: Pointer,
    weight_bytes: int,
    pairs: int,
    ahead: Pointer,
    ahead_step: int,
    scales: Pointer,
    addend: Pointer,
    addend_stride: int,
    out: Pointer,
    out_stride: int,
) -> None:
    """Call `tile_product`. Its long code is then generated once, and not at every call site."""
    tile_product(
        rows,
        x,
        x_stride,
        row_scales,
        weights,
        weight_bytes,
        pairs,
        ahead,
        ahead_step,
        scales,
        addend,
        addend_stride,
        out,
        out_stride,
    )


@inner
def quantise(x: Pointer, count: int, limit: int, out: Pointer) -> float32:
    """Quantise `x` [count] to integers within +/-`limit` in `out`, and return their scale.

    The scale is NaN if any input is, so that the runtime can detect it in the output.
    """
    peak, total = SMALLEST, float32(0)
    for j in range(count):
        peak = greater(peak, abs(x[j]))
        total += x[j]
    factor = float32(limit) / peak
    for j in range(count):
        out[j] = float32(x[j] * factor + ROUNDING).view(np.int32)
    # `greater` may drop a NaN but the sum does not, and NaN times zero is NaN.
    return peak / float32(limit) + total * float32(0)


@inner
def normalise(x: Pointer, count: int, affine: Pointer, epsilon: float, out: Pointer) -> None:
    """Apply LayerNorm to `x` [count]. `affine` [2, count] holds the gains and the shifts."""
    total, power = float32(0), float32(0)
    for j in range(count):
        total += x[j]
    mean = total / float32(count)
    for j in range(count):
        power += (x[j] - mean) * (x[j] - mean)
    scale = float32(1 / np.sqrt(power / count + epsilon))
    for j in range(count):
        out[j] = (x[j] - mean) * scale * affine[j] + affine[count + j]


@inner
def exp(x: float32) -> float32:
    """Approximate e**x in a form that vectorises.

    The relative error is under 1e-5 from -60 to 60, and `x` is clamped to that range.
    """
    x = float32(-60) if x < -60 else x
    x = (float32(60) if x > 60 else x) * float32(1 / np.log(2))
    # 2**x is 2**exponent, which is built from bits, times 2**t, which a polynomial gives.
    exponent = np.rint(x)
    t = x - exponent
    series = float32(0.0096760) + t * float32(0.0013400)
    series = float32(0.0555033) + t * series
    series = float32(0.2402211) + t * series
    series = float32(0.6931472) + t * series
    bits = float32(exponent + (ROUNDING + float32(127))).view(np.int32)
    return (float32(1) + t * series) * np.int32(bits << 23).view(float32)


@inner
def sigmoid(x: float32) -> float32:
    """Return the logistic function of `x`."""
    return float32(1) / (float32(1) + exp(-x))


@inner
def normal_probability(x: float32) -> float32:
    """Approximate the normal distribution's cumulative probability, which GELU multiplies by.

    It is formula 26.2.16 of Abramowitz and Stegun, whose error is about 1e-5.
    """
    t = float32(1) / (float32(1) + float32(0.33267) * abs(x))
    series = t * (float32(0.4361836) + t * (float32(-0.1201676) + t * float32(0.9372980)))
    tail = series * exp(float32(-0.5) * x * x) * float32(1 / np.sqrt(2 * np.pi))
    return tail if x < 0 else float32(1) - tail
