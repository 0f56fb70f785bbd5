"""One head's relative-position attention over its KV cache, reading only the filled tiles."""

from typing import NamedTuple

import numpy as np
from numpy import float32

from streamtse.kernels.cpu import INT8_LIMIT, INT16_LIMIT, SCALE_BYTES, TILE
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
from streamtse.kernels.cpu.tile import MAX_ROWS

MASKED = float32(-1e30)
CONTENT, POSITION = range(2)  # the two kinds of query
ZEROS, ONES = np.zeros(TILE, float32), np.ones(TILE, float32)


class AttentionWindow(NamedTuple):
    """The cache rows that a pass attends to, as in `model.cache.layout.AttentionWindow`."""

    prefix: int  # rows for the reference, at the front of the cache
    block: int  # rows for each chunk
    blocks: int  # chunks in the ring
    chunk: int  # the current chunk's index
    offset: int  # of the pass's first position, within its block
    prefix_length: int  # real rows, at the end of the prefix
    padding: int  # masked rows at the start of chunk 0
    bidirectional: int  # rows at the front of the block that all of its queries see


class Head(NamedTuple):
    """One attention head's KV cache and constants."""

    width: int
    cache: Pointer
    query_biases: Pointer  # [2, width]: for the content query, and then for the position query
    table: Matrix  # the position table: a column for each distance, from the largest down
    first_tile: int  # of this head's part of the table
    farthest: int  # the largest distance in the table


def scratch_floats(head_width: int, columns: int) -> int:
    """Return the floats of scratch that `attend` needs.

    `columns` bounds both the distances in a head's position table and the rows in its cache.
    """
    return 4 * MAX_ROWS * (columns + head_width + 2 * TILE)


@inner
def first_new_row(window: AttentionWindow) -> int:
    """Return the cache row at which the pass stores its first position."""
    return window.prefix + window.chunk % window.blocks * window.block + window.offset


@inner
def store(head: Head, row: int, key: Pointer, value: Pointer, quantised: Pointer) -> None:
    """Quantise a key and a value, each [width], to INT8, and write them at a row of the cache.

    `quantised` is scratch. The key's scale includes attention's factor of 1 / sqrt(width).
    """
    values, size = record_parts(head.width)
    record, column = at(head.cache, row // TILE * size), row % TILE
    scales = view(at(record, values - SCALE_BYTES), float32)
    scales[column] = quantise(key, head.width, INT8_LIMIT, quantised) / np.sqrt(float32(head.width))
    for j in range(head.width):
        record[j // 2 * PAIR_BYTES + 2 * column + j % 2] = quantised[j]
    scales[TILE + column] = quantise(value, head.width, INT8_LIMIT, quantised)
    start = values + column // 2 * PAIR_BYTES + column % 2
    for j in range(head.width):
        record[start + j // TILE * TILE * TILE + j % TILE * 2] = quantised[j]


@inner
def _visible_ranges(window: AttentionWindow, query: int) -> tuple[tuple[int, int, int], ...]:
    """Return the cache rows that a query attends to, as three ranges in the order of their rows.

    They are the prefix; the ring from its start to the newest visible row; and the older chunks
    beyond the current block, of which there are none until the ring has wrapped.

    Each range is (first, end, origin). A row's distance from the query is `origin - row`, so the
    kernel needs neither a mask nor a gather.
    """
    prefix, block, blocks, chunk, offset, prefix_length, padding, bidirectional = window
    offset += query
    start, ring = first_new_row(window) - window.offset, blocks * block
    newest, end = start + max(offset + 1, bidirectional), prefix + ring
    wrapped = chunk >= blocks
    return (
        (prefix - prefix_length, prefix, min(chunk, blocks - 1) * block + offset + prefix),
        (min(prefix + (0 if wrapped else padding), newest), newest, start + offset),
        (start + block if wrapped else newest, end if wrapped else newest, start + offset + ring),
    )


@inner
def _softmax(
    window: AttentionWindow,
    query: int,
    scores: Pointer,
    by_row: Pointer,
    value_scales: Pointer,
    first: int,
    end: int,
) -> float32:
    """Turn one query's `scores` for rows `first` to `end` into attention weights, in place.

    The position score for a distance is added from `by_row[-distance]`. Masked rows get zero. The
    weights are multiplied by the values' scales but not normalised: their divisor is returned.
    """
    ranges, best, total, cursor = _visible_ranges(window, query), MASKED, float32(0), first
    for start, stop, distance in ranges:
        by_distance = at(by_row, -distance)
        for row in range(start, stop):
            scores[row] += by_distance[row]
            best = greater(best, scores[row])
    for start, stop, _ in ranges:
        for row in range(cursor, start):
            scores[row] = 0
        for row in range(start, stop):
            weight = exp(scores[row] - best)
            total += weight
            scores[row] = weight * value_scales[row]
        cursor = stop
    for row in range(cursor, end):
        scores[row] = 0
    return float32(1) if total == 0 else total  # a padding query has no visible keys


@inner
def attend(
    head: Head,
    window: AttentionWindow,
    query: int,
    count: int,
    queries: Pointer,
    stride: int,
    out: Pointer,
    out_stride: int,
    scratch: Pointer,
) -> None:
    """Attend from `queries` [count, width] over the head's cache, into `out` [count, width].

    `query` is the index of the first of them within the pass, and `count` is at most MAX_ROWS.
    Their own keys and values must already have been stored.
    """
    width, (values, size) = head.width, record_parts(head.width)
    last = _visible_ranges(window, query + count - 1)
    first_tile, end_tile = last[0][0] // TILE, tiles_for(last[2][1])
    far = last[0][2] - last[0][0]
    near = min(window.offset + query + 1 - window.bidirectional, 0)
    columns = (head.farthest - far) // TILE, tiles_for(head.farthest - near + 1)
    rows, span = end_tile * TILE, (columns[1] - columns[0]) * TILE
    padded = tiles_for(width) * TILE

    scales, sums = scratch, at(scratch, TILE)
    value_scales = at(sums, count * padded)
    scores = at(value_scales, rows)
    by_distance = at(scores, count * rows)
    quantised = view(at(by_distance, count * span), np.int16)

    # Quantise the position queries, and score them against the table. Then quantise the content
    # queries, which stay in `quantised` to be scored against the keys, one record at a time.
    for kind in (POSITION, CONTENT):
        for i in range(count):
            for j in range(width):
                sums[j] = queries[i * stride + j] + head.query_biases[kind * width + j]
            scales[i] = quantise(sums, width, head.table.limit, at(quantised, i * padded))
        if kind == POSITION:
            tiles = head.first_tile + columns[0], head.first_tile + columns[1]
            product(
                quantised, padded, scales, count, head.table, tiles[0], tiles[1], by_distance, span
            )
    zeros, ones = view(ZEROS, float32), view(ONES, float32)
    for tile in range(first_tile, end_tile):
        record = at(head.cache, tile * size)
        stored_scales = view(at(record, values - SCALE_BYTES), float32)
        multiply(
            count,
            quantised,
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

    # Take each query's softmax, and quantise its weights to INT16.
    first, by_row = first_tile * TILE, at(by_distance, head.farthest - columns[0] * TILE)
    for i in range(count):
        query_scores = at(scores, i * rows)
        total = _softmax(
            window, query + i, query_scores, at(by_row, i * span), value_scales, first, rows
        )
        weights = at(quantised, i * rows + first)
        scales[i] = quantise(at(query_scores, first), rows - first, INT16_LIMIT, weights) / total
    # Sum the values by those weights, one record at a time.
    for j in range(count * padded):
        sums[j] = 0
    for tile in range(first_tile, end_tile):
        for column in range(0, padded, TILE):
            value_tile, part = (
                at(head.cache, tile * size + values + column * TILE),
                at(sums, column),
            )
            multiply(
                count,
                at(quantised, tile * TILE),
                rows,
                scales,
                value_tile,
                1,
                TILE // 2,
                at(value_tile, size),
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
