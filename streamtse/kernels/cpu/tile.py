"""The inner loop of every matrix product: INT16 rows times a tile of INT8 or INT16 weights.

Sums are INT32. Quantising activations to INT16 loses almost nothing, and x86 still multiplies them
at twice the rate of FP32. The loop is written as LLVM IR, because Numba compiles no Python loop to
these instructions.
"""

from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.types.misc import CPointer
from numba.extending import intrinsic

from streamtse.kernels.cpu import TILE

MAX_ROWS = 6
LINE_BYTES = 64
INT8, INT16, INT32, INT64 = map(ir.IntType, (8, 16, 32, 64))


class Vectors(NamedTuple):
    """What an instruction set offers the inner loop."""

    lanes: int  # 32-bit values in a register
    registers: int  # that can be spared for sums
    multiply_pairs: str | None  # the intrinsic that multiplies INT16s and adds adjacent pairs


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
    "weights": CPointer(numba.int8),
    "weight_bytes": numba.int64,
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
    weights: Any,
    weight_bytes: Any,
    pairs: Any,
    ahead: Any,
    ahead_step: Any,
    scales: Any,
    addend: Any,
    addend_stride: Any,
    out: Any,
    out_stride: Any,
) -> Any:
    """Compute `out = x @ weights * row_scales * scales + addend`, for 1 to MAX_ROWS rows.

    `x` is [rows, 2 * pairs] and `weights` is one tile, [pairs, TILE, 2]. `row_scales` is [rows],
    `scales` is [TILE], and `addend` and `out` are [rows, TILE]. While it computes, it prefetches
    memory from `ahead` on, advancing by `ahead_step` bytes for each pair of inputs.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        features = context.codegen().magic_tuple()[2].split(",")
        vectors = next((x for name, x in VECTORS.items() if name in features), PORTABLE)
        writer = _Writer(builder, vectors, dict(zip(ARGUMENTS, values, strict=True)))
        writer.every_shape()

    return numba.void(*ARGUMENTS.values()), generate


class _Writer:
    """Emits the LLVM IR of `tile_product`."""

    def __init__(self, builder: Any, vectors: Vectors, arguments: dict[str, Any]) -> None:
        self._builder, self._vectors, self._arguments = builder, vectors, arguments
        self._sums = ir.VectorType(INT32, vectors.lanes)
        self._floats = ir.VectorType(ir.FloatType(), vectors.lanes)
        self._int16s = ir.VectorType(INT16, 2 * vectors.lanes)

    def every_shape(self) -> None:
        """Emit a switch with one unrolled loop for each number of rows and type of weight."""
        b, arguments = self._builder, self._arguments
        done = b.append_basic_block()
        shapes = b.switch(
            b.add(b.mul(arguments["rows"], INT64(2)), arguments["weight_bytes"]), done
        )
        for rows in range(1, MAX_ROWS + 1):
            for weight_type in (INT8, INT16):
                shapes.add_case(
                    INT64(2 * rows + weight_type.width // 8), block := b.append_basic_block()
                )
                b.position_at_end(block)
                # The most registers of sums that each row can have, as a power of two.
                fitting = 1 << (self._vectors.registers // rows).bit_length() - 1
                columns = min(fitting * self._vectors.lanes, TILE)
                with cgutils.for_range_slice(b, INT64(0), INT64(TILE), INT64(columns)) as (
                    first,
                    _,
                ):
                    self._store(self._sum(rows, weight_type, first, columns), first)
                b.branch(done)
        b.position_at_end(done)

    def _sum(self, rows: int, weight_type: Any, first: Any, columns: int) -> list[list[Any]]:
        """Emit the loop that sums `columns` outputs from `first` on. Return each row's sums."""
        b, arguments, lanes = self._builder, self._arguments, self._vectors.lanes
        starts = range(0, columns, lanes)
        sums = [
            [cgutils.alloca_once_value(b, self._sums(None)) for _ in starts] for _ in range(rows)
        ]
        weights, stored = (
            b.bitcast(arguments["weights"], weight_type.as_pointer()),
            ir.VectorType(weight_type, 2 * lanes),
        )
        with cgutils.for_range(b, arguments["pairs"]) as loop:
            prefetched = b.gep(arguments["ahead"], [b.mul(loop.index, arguments["ahead_step"])])
            for line in (0, LINE_BYTES):
                hints = b.gep(prefetched, [INT64(line)]), INT32(0), INT32(3), INT32(1)
                self._call("llvm.prefetch.p0", ir.VoidType(), hints)
            pair = b.gep(weights, [b.mul(b.add(b.mul(loop.index, INT64(TILE)), first), INT64(2))])
            vectors = [b.sext(self._load(pair, 2 * x, stored), self._int16s) for x in starts]
            for row in range(rows):
                inputs = b.gep(self._row("x", row), [b.mul(loop.index, INT64(2))])
                both = b.bitcast(self._broadcast(self._load(inputs, 0, INT32)), self._int16s)
                for total, weight in zip(sums[row], vectors, strict=True):
                    b.store(b.add(b.load(total), self._pair_sums(both, weight)), total)
        return sums

    def _pair_sums(self, x: Any, y: Any) -> Any:
        b, lanes = self._builder, self._vectors.lanes
        if self._vectors.multiply_pairs:  # LLVM fuses it with the addition, if there is VNNI
            return self._call(self._vectors.multiply_pairs, self._sums, (x, y))
        terms = b.mul(*(b.sext(z, ir.VectorType(INT32, 2 * lanes)) for z in (x, y)))
        halves = (self._sums(list(range(odd, 2 * lanes, 2))) for odd in (0, 1))
        return b.add(*(b.shuffle_vector(terms, terms, half) for half in halves))

    def _store(self, sums: list[list[Any]], first: Any) -> None:
        """Emit the code that dequantises the sums, adds the addend and stores the result."""
        b, arguments = self._builder, self._arguments
        for row, totals in enumerate(sums):
            row_scale = self._broadcast(self._load(arguments["row_scales"], row, ir.FloatType()))
            pointers = arguments["scales"], self._row("addend", row), self._row("out", row)
            scales, addend, out = (b.gep(x, [first]) for x in pointers)
            for index, total in enumerate(totals):
                column = index * self._vectors.lanes
                y = b.fmul(b.sitofp(b.load(total), self._floats), row_scale)
                y = b.fmul(y, self._load(scales, column, self._floats), flags=["contract"])
                y = b.fadd(y, self._load(addend, column, self._floats), flags=["contract"])
                b.store(y, b.bitcast(b.gep(out, [INT64(column)]), y.type.as_pointer()), align=4)

    def _row(self, name: str, row: int) -> Any:
        b = self._builder
        return b.gep(self._arguments[name], [b.mul(self._arguments[f"{name}_stride"], INT64(row))])

    def _load(self, pointer: Any, index: int, kind: Any) -> Any:
        b = self._builder
        return b.load(b.bitcast(b.gep(pointer, [INT64(index)]), kind.as_pointer()), align=1)

    def _broadcast(self, value: Any) -> Any:
        empty = ir.VectorType(value.type, self._vectors.lanes)(None)
        one = self._builder.insert_element(empty, value, INT32(0))
        return self._builder.shuffle_vector(one, one, self._sums(None))

    def _call(self, name: str, result: Any, values: Any) -> Any:
        kind = ir.FunctionType(result, [x.type for x in values])
        b = self._builder
        return b.call(cgutils.get_or_insert_function(b.module, kind, name), values)
