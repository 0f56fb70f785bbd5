"""One head's relative-position attention over its cache, at a cost set by what is filled."""

from typing import NamedTuple

import numpy as np
from numpy import float32

from streamtse.kernels.cpu import BYTE_LIMIT, SCALE_BYTES, TILE, WORD_LIMIT
from streamtse.kernels.cpu.arithmetic import (
    PAIR_BYTES,
    Matrix,
    exp,
    multiply,
    product,
    quantise,
    record_parts,
    tiles_for,
)
from streamtse.kernels.cpu.primitives import Pointer, at, greater, inner, view
from streamtse.kernels.cpu.tile import MOST_ROWS

UNSEEN = float32(-1e30)
ZEROS, ONES = np.zeros(TILE, float32), np.ones(TILE, float32)


class AttentionWindow(NamedTuple):
    """As `model.layout.AttentionWindow`."""

    prefix: int
    block: int
    blocks: int
    chunk: int
    offset: int
    prefix_length: int
    padding: int
    seen: int


class Head(NamedTuple):
    width: int
    cache: Pointer
    query_biases: Pointer  # for content, then for position
    table: Matrix  # a column for each distance, from the farthest down
    first_tile: int  # of this head's part of the table
    farthest: int


def scratch_floats(head_width: int, columns: int) -> int:
    """What `attend` needs, with so many columns in a head's table or rows in its cache."""
    return 4 * MOST_ROWS * (columns + head_width + 2 * TILE)


@inner
def own_row(sight: AttentionWindow) -> int:
    return sight.prefix + sight.chunk % sight.blocks * sight.block + sight.offset


@inner
def store(head: Head, row: int, key: Pointer, value: Pointer, whole: Pointer) -> None:
    values, size = record_parts(head.width)
    record, column = at(head.cache, row // TILE * size), row % TILE
    scales = view(at(record, values - SCALE_BYTES), float32)
    scales[column] = quantise(key, head.width, BYTE_LIMIT, whole) / np.sqrt(float32(head.width))
    for j in range(head.width):
        record[j // 2 * PAIR_BYTES + 2 * column + j % 2] = whole[j]
    scales[TILE + column] = quantise(value, head.width, BYTE_LIMIT, whole)
    start = values + column // 2 * PAIR_BYTES + column % 2
    for j in range(head.width):
        record[start + j // TILE * TILE * TILE + j % TILE * 2] = whole[j]


@inner
def _runs(sight: AttentionWindow, query: int) -> tuple[tuple[int, int, int], ...]:
    """The rows in sight, in order, as (first, end, the distance that row 0 would have)."""
    prefix, block, blocks, chunk, offset, prefix_length, padding, seen = sight
    offset += query
    start, ring = own_row(sight) - sight.offset, blocks * block
    newest, end = start + max(offset + 1, seen), prefix + ring
    wrapped = chunk >= blocks
    return (
        (prefix - prefix_length, prefix, min(chunk, blocks - 1) * block + offset + prefix),
        (min(prefix + (0 if wrapped else padding), newest), newest, start + offset),
        (start + block if wrapped else newest, end if wrapped else newest, start + offset + ring),
    )


@inner
def _weigh(
    sight: AttentionWindow,
    query: int,
    scores: Pointer,
    by_row: Pointer,
    value_scales: Pointer,
    first: int,
    end: int,
) -> float32:
    """Turn scores into weights on the stored values, in place, and return the softmax's divisor.

    The score for a distance is at `by_row` less that distance.
    """
    runs, best, total, cursor = _runs(sight, query), UNSEEN, float32(0), first
    for start, stop, distance in runs:
        by_distance = at(by_row, -distance)
        for row in range(start, stop):
            scores[row] += by_distance[row]
            best = greater(best, scores[row])
    for start, stop, _ in runs:
        for row in range(cursor, start):
            scores[row] = 0
        for row in range(start, stop):
            weight = exp(scores[row] - best)
            total += weight
            scores[row] = weight * value_scales[row]
        cursor = stop
    for row in range(cursor, end):
        scores[row] = 0
    return float32(1) if total == 0 else total  # a padding row sees nothing


@inner
def attend(
    head: Head,
    sight: AttentionWindow,
    query: int,
    count: int,
    queries: Pointer,
    stride: int,
    out: Pointer,
    out_stride: int,
    scratch: Pointer,
) -> None:
    """For the `count` places from `query` on, which are MOST_ROWS at most."""
    width, (values, size) = head.width, record_parts(head.width)
    last = _runs(sight, query + count - 1)
    first_tile, end_tile = last[0][0] // TILE, tiles_for(last[2][1])
    far = last[0][2] - last[0][0]
    near = min(sight.offset + query + 1 - sight.seen, 0)
    columns = (head.farthest - far) // TILE, tiles_for(head.farthest - near + 1)
    rows, span = end_tile * TILE, (columns[1] - columns[0]) * TILE
    padded = tiles_for(width) * TILE

    scales, sums = scratch, at(scratch, TILE)
    value_scales = at(sums, count * padded)
    scores = at(value_scales, rows)
    by_distance = at(scores, count * rows)
    whole = view(at(by_distance, count * span), np.int16)

    for kind in (1, 0):
        for i in range(count):
            for j in range(width):
                sums[j] = queries[i * stride + j] + head.query_biases[kind * width + j]
            scales[i] = quantise(sums, width, head.table.limit, at(whole, i * padded))
        if kind:
            tiles = head.first_tile + columns[0], head.first_tile + columns[1]
            product(whole, padded, scales, count, head.table, tiles[0], tiles[1], by_distance, span)
    zeros, ones = view(ZEROS, float32), view(ONES, float32)
    for tile in range(first_tile, end_tile):
        record = at(head.cache, tile * size)
        stored_scales = view(at(record, values - SCALE_BYTES), float32)
        multiply(
            count,
            whole,
            padded,
            scales,
            record,
            1,
            (width + 1) // 2,
            at(record, size),
            PAIR_BYTES,
            stored_scales,
            zeros,
            0,
            at(scores, tile * TILE),
            rows,
        )
        for j in range(TILE):
            value_scales[tile * TILE + j] = stored_scales[TILE + j]

    first, by_row = first_tile * TILE, at(by_distance, head.farthest - columns[0] * TILE)
    for i in range(count):
        own = at(scores, i * rows)
        total = _weigh(sight, query + i, own, at(by_row, i * span), value_scales, first, rows)
        weights = at(whole, i * rows + first)
        scales[i] = quantise(at(own, first), rows - first, WORD_LIMIT, weights) / total
    for j in range(count * padded):
        sums[j] = 0
    for tile in range(first_tile, end_tile):
        for column in range(0, padded, TILE):
            cells, part = at(head.cache, tile * size + values + column * TILE), at(sums, column)
            multiply(
                count,
                at(whole, tile * TILE),
                rows,
                scales,
                cells,
                1,
                TILE // 2,
                at(cells, size),
                PAIR_BYTES,
                ones,
                part,
                padded,
                part,
                padded,
            )
    for i in range(count):
        for j in range(width):
            out[i * out_stride + j] = sums[i * padded + j]
