"""The one inner product: 16-bit rows times a tile of 8-bit or 16-bit weights, summed in 32 bits.

Rows of 16 bits lose almost nothing, and x86 still multiplies them at twice the rate of FP32.
It is written as LLVM's instructions, because no loop compiles to this.
"""

from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.types.misc import CPointer
from numba.extending import intrinsic

from streamtse.kernels.cpu import TILE

MOST_ROWS = 6
LINE_BYTES = 64
BYTE, WORD, INT, LONG = map(ir.IntType, (8, 16, 32, 64))


class Vectors(NamedTuple):
    lanes: int
    registers: int  # that can be spared for sums
    multiply_pairs: str | None


VECTORS = {
    "+avx512bw": Vectors(16, 24, "llvm.x86.avx512.pmaddw.d.512"),
    "+avx2": Vectors(8, 12, "llvm.x86.avx2.pmadd.wd"),
}
PORTABLE = Vectors(4, 24, None)
ARGUMENTS = {
    "rows": numba.int64,
    "x": CPointer(numba.int16),
    "x_stride": numba.int64,
    "row_scales": CPointer(numba.float32),
    "cells": CPointer(numba.int8),
    "cell_bytes": numba.int64,
    "pairs": numba.int64,
    "ahead": CPointer(numba.int8),
    "ahead_step": numba.int64,
    "scales": CPointer(numba.float32),
    "addend": CPointer(numba.float32),
    "addend_stride": numba.int64,
    "out": CPointer(numba.float32),
    "out_stride": numba.int64,
}


@intrinsic
def tile_product(
    typing: Any,
    rows: Any,
    x: Any,
    x_stride: Any,
    row_scales: Any,
    cells: Any,
    cell_bytes: Any,
    pairs: Any,
    ahead: Any,
    ahead_step: Any,
    scales: Any,
    addend: Any,
    addend_stride: Any,
    out: Any,
    out_stride: Any,
) -> Any:
    """out = x @ cells * row_scales * scales + addend, for 1 to MOST_ROWS rows.

    Meanwhile it fetches memory from `ahead` on, by `ahead_step` bytes for each pair of inputs.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        features = context.codegen().magic_tuple()[2].split(",")
        vectors = next((x for name, x in VECTORS.items() if name in features), PORTABLE)
        writer = _Writer(builder, vectors, dict(zip(ARGUMENTS, values, strict=True)))
        writer.every_shape()

    return numba.void(*ARGUMENTS.values()), generate


class _Writer:
    def __init__(self, builder: Any, vectors: Vectors, given: dict[str, Any]) -> None:
        self._builder, self._vectors, self._given = builder, vectors, given
        self._sums = ir.VectorType(INT, vectors.lanes)
        self._floats = ir.VectorType(ir.FloatType(), vectors.lanes)
        self._words = ir.VectorType(WORD, 2 * vectors.lanes)

    def every_shape(self) -> None:
        b, given = self._builder, self._given
        done = b.append_basic_block()
        shapes = b.switch(b.add(b.mul(given["rows"], LONG(2)), given["cell_bytes"]), done)
        for rows in range(1, MOST_ROWS + 1):
            for cell in (BYTE, WORD):
                shapes.add_case(LONG(2 * rows + cell.width // 8), block := b.append_basic_block())
                b.position_at_end(block)
                fitting = 1 << (self._vectors.registers // rows).bit_length() - 1
                columns = min(fitting * self._vectors.lanes, TILE)
                with cgutils.for_range_slice(b, LONG(0), LONG(TILE), LONG(columns)) as (first, _):
                    self._store(self._sum(rows, cell, first, columns), first)
                b.branch(done)
        b.position_at_end(done)

    def _sum(self, rows: int, cell: Any, first: Any, columns: int) -> list[list[Any]]:
        b, given, lanes = self._builder, self._given, self._vectors.lanes
        starts = range(0, columns, lanes)
        sums = [
            [cgutils.alloca_once_value(b, self._sums(None)) for _ in starts] for _ in range(rows)
        ]
        cells, stored = b.bitcast(given["cells"], cell.as_pointer()), ir.VectorType(cell, 2 * lanes)
        with cgutils.for_range(b, given["pairs"]) as loop:
            early = b.gep(given["ahead"], [b.mul(loop.index, given["ahead_step"])])
            for line in (0, LINE_BYTES):
                hints = b.gep(early, [LONG(line)]), INT(0), INT(3), INT(1)
                self._call("llvm.prefetch.p0", ir.VoidType(), hints)
            pair = b.gep(cells, [b.mul(b.add(b.mul(loop.index, LONG(TILE)), first), LONG(2))])
            weights = [b.sext(self._load(pair, 2 * x, stored), self._words) for x in starts]
            for row in range(rows):
                inputs = b.gep(self._row("x", row), [b.mul(loop.index, LONG(2))])
                both = b.bitcast(self._spread(self._load(inputs, 0, INT)), self._words)
                for total, weight in zip(sums[row], weights, strict=True):
                    b.store(b.add(b.load(total), self._pair_sums(both, weight)), total)
        return sums

    def _pair_sums(self, x: Any, y: Any) -> Any:
        b, lanes = self._builder, self._vectors.lanes
        if self._vectors.multiply_pairs:  # with the addition, it becomes VNNI where there is that
            return self._call(self._vectors.multiply_pairs, self._sums, (x, y))
        terms = b.mul(*(b.sext(z, ir.VectorType(INT, 2 * lanes)) for z in (x, y)))
        halves = (self._sums(list(range(odd, 2 * lanes, 2))) for odd in (0, 1))
        return b.add(*(b.shuffle_vector(terms, terms, half) for half in halves))

    def _store(self, sums: list[list[Any]], first: Any) -> None:
        b, given = self._builder, self._given
        for row, totals in enumerate(sums):
            row_scale = self._spread(self._load(given["row_scales"], row, ir.FloatType()))
            pointers = given["scales"], self._row("addend", row), self._row("out", row)
            scales, addend, out = (b.gep(x, [first]) for x in pointers)
            for index, total in enumerate(totals):
                column = index * self._vectors.lanes
                y = b.fmul(b.sitofp(b.load(total), self._floats), row_scale)
                y = b.fmul(y, self._load(scales, column, self._floats), flags=["contract"])
                y = b.fadd(y, self._load(addend, column, self._floats), flags=["contract"])
                b.store(y, b.bitcast(b.gep(out, [LONG(column)]), y.type.as_pointer()), align=4)

    def _row(self, name: str, row: int) -> Any:
        b = self._builder
        return b.gep(self._given[name], [b.mul(self._given[f"{name}_stride"], LONG(row))])

    def _load(self, pointer: Any, index: int, kind: Any) -> Any:
        b = self._builder
        return b.load(b.bitcast(b.gep(pointer, [LONG(index)]), kind.as_pointer()), align=1)

    def _spread(self, value: Any) -> Any:
        empty = ir.VectorType(value.type, self._vectors.lanes)(None)
        one = self._builder.insert_element(empty, value, INT(0))
        return self._builder.shuffle_vector(one, one, self._sums(None))

    def _call(self, name: str, result: Any, values: Any) -> Any:
        kind = ir.FunctionType(result, [x.type for x in values])
        b = self._builder
        return b.call(cgutils.get_or_insert_function(b.module, kind, name), values)
