"""Rows, matrices and their products."""

from typing import NamedTuple

import numpy as np
from numpy import float32

from streamtse.kernels import cpu as fused
from streamtse.kernels.cpu import HEADER_BYTES, TILE
from streamtse.kernels.cpu.primitives import Pointer, at, greater, inner, view
from streamtse.kernels.cpu.tile import MOST_ROWS, tile_product

tiles_for, record_parts = inner(fused.tiles_for), inner(fused.record_parts)
SMALLEST = float32(1e-30)  # so that all zeros divide
PAIR_BYTES = 2 * TILE
FETCHED_AHEAD = 4_096
ROUNDING = float32(1.5 * 2**23)  # a float this large has a whole number in its last bits


class Matrix(NamedTuple):
    inputs: int
    outputs: int
    cell_bytes: int
    limit: int  # the largest input at which no sum can overflow
    scales: Pointer
    biases: Pointer
    cells: Pointer


@inner
def matrix_at(memory: Pointer, offset: int) -> Matrix:
    header = view(at(memory, offset), np.int64)
    scales, columns = view(at(memory, offset + HEADER_BYTES), float32), tiles_for(header[1]) * TILE
    cells = view(at(scales, 2 * columns), np.int8)
    return Matrix(header[0], header[1], header[2], header[3], scales, at(scales, columns), cells)


@inner
def row_group(rows: int, group: int) -> tuple[int, int]:
    """The first row and the count, with rows in as few and as even groups as they fit in."""
    groups = row_groups(rows)
    first = rows * group // groups
    return first, rows * (group + 1) // groups - first


@inner
def row_groups(rows: int) -> int:
    return (rows + MOST_ROWS - 1) // MOST_ROWS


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
    """x @ these tiles, plus their biases. `out` starts at the first of them."""
    pairs, groups = (matrix.inputs + 1) // 2, row_groups(rows)
    tile_bytes = pairs * PAIR_BYTES * matrix.cell_bytes
    # One group is bound by memory. Several take turns to fetch the next tile while they compute.
    lead = FETCHED_AHEAD if groups == 1 else tile_bytes
    step = (PAIR_BYTES * matrix.cell_bytes + groups - 1) // groups
    for tile in range(first_tile, end_tile):
        cells = at(matrix.cells, tile * tile_bytes)
        scales, biases = at(matrix.scales, tile * TILE), at(matrix.biases, tile * TILE)
        for group in range(groups):
            row, count = row_group(rows, group)
            multiply(
                count,
                at(x, row * x_stride),
                x_stride,
                at(row_scales, row),
                cells,
                matrix.cell_bytes,
                pairs,
                at(cells, lead + group * step * pairs),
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
    cells: Pointer,
    cell_bytes: int,
    pairs: int,
    ahead: Pointer,
    ahead_step: int,
    scales: Pointer,
    addend: Pointer,
    addend_stride: int,
    out: Pointer,
    out_stride: int,
) -> None:
    """`tile_product`, written out once and not at each use."""
    tile_product(
        rows,
        x,
        x_stride,
        row_scales,
        cells,
        cell_bytes,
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
    """Write whole numbers up to `limit`, and return their scale. It is NaN if any input is."""
    peak, total = SMALLEST, float32(0)
    for j in range(count):
        peak = greater(peak, abs(x[j]))
        total += x[j]
    factor = float32(limit) / peak
    for j in range(count):
        out[j] = float32(x[j] * factor + ROUNDING).view(np.int32)
    return peak / float32(limit) + total * float32(0)


@inner
def normalise(x: Pointer, count: int, affine: Pointer, epsilon: float, out: Pointer) -> None:
    """LayerNorm. `affine` is the gains and then the shifts."""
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
    """Within 1e-5 of its value from -60 to 60, flat beyond, and in a form that vectorises."""
    x = float32(-60) if x < -60 else x
    x = (float32(60) if x > 60 else x) * float32(1 / np.log(2))
    whole = np.rint(x)
    t = x - whole
    series = float32(0.0096760) + t * float32(0.0013400)
    series = float32(0.0555033) + t * series
    series = float32(0.2402211) + t * series
    series = float32(0.6931472) + t * series
    bits = float32(whole + (ROUNDING + float32(127))).view(np.int32)
    return (float32(1) + t * series) * np.int32(bits << 23).view(float32)


@inner
def sigmoid(x: float32) -> float32:
    return float32(1) / (float32(1) + exp(-x))
