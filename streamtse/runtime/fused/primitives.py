"""What the fused step is built from: atomic counters, and a product that keeps up with memory."""

from contextlib import suppress
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import float32

from streamtse.runtime.backends.base import Array
from streamtse.runtime.fused import TILE

LINE_BYTES = 64


def compiled(function: Any) -> Any:
    # NaN must still spread, so that the runtime sees it.
    flags = {"reassoc", "contract", "arcp", "nsz"}
    # With no allocator there are no reference counts, which threads would fight over.
    kernel = numba.njit(function, nogil=True, fastmath=flags, error_model="numpy", _nrt=False)
    with suppress(RuntimeError):  # with nowhere to write, each process compiles for itself
        kernel.enable_caching()
    return kernel


@intrinsic
def atomic(typing: Any, counters: Any, index: Any, added: Any) -> Any:
    """Return a counter's value, and then add to it. With None, only read it."""
    reads = added == numba.none

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(counters)(context, builder, values[0]).data
        address = builder.gep(data, [values[1]])
        if reads:
            return builder.load_atomic(address, "acquire", 8)
        return builder.atomic_rmw("add", address, values[2], "acq_rel")

    return numba.int64(counters, numba.int64, added if reads else numba.int64), generate


@intrinsic
def _tile(typing: Any, x: Any, matrix: Any, y: Any, column: Any, ahead: Any) -> Any:
    """TILE columns of x @ matrix, fetching `ahead` bytes early. Loops do not compile to this."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arrays = zip((x, matrix, y), values, strict=False)
        inputs, cells, out = (context.make_array(kind)(context, builder, v) for kind, v in arrays)
        word, byte = ir.IntType(32), ir.IntType(8).as_pointer()
        floats = ir.VectorType(ir.FloatType(), TILE)
        stored = ir.VectorType(context.get_data_type(matrix.dtype), TILE)
        hint = ir.FunctionType(ir.VoidType(), [byte, word, word, word])
        prefetch = cgutils.get_or_insert_function(builder.module, hint, "llvm.prefetch.p0")
        total = cgutils.alloca_once_value(builder, floats(None))
        with cgutils.for_range(builder, inputs.nitems) as loop:
            start = builder.mul(loop.index, builder.extract_value(cells.shape, 1))
            address = builder.gep(cells.data, [builder.add(start, values[3])])
            early = builder.gep(builder.bitcast(address, byte), [values[4]])
            for line in range(0, TILE * matrix.dtype.bitwidth // 8, LINE_BYTES):
                builder.call(prefetch, [builder.gep(early, [word(line)]), *map(word, (0, 3, 1))])
            row = builder.load(builder.bitcast(address, stored.as_pointer()), align=1)
            factor = builder.load(builder.gep(inputs.data, [loop.index]))
            factor = builder.insert_element(floats(None), factor, word(0))
            factor = builder.shuffle_vector(factor, factor, ir.VectorType(word, TILE)([0] * TILE))
            row = row if stored == floats else builder.sitofp(row, floats)
            term = builder.fmul(row, factor, flags=["contract"])
            builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        target = builder.bitcast(builder.gep(out.data, [values[3]]), floats.as_pointer())
        builder.store(builder.load(total), target, align=4)

    return numba.void(x, matrix, y, numba.int64, numba.int64), generate


@compiled
def product(x: Array, matrix: Array, y: Array) -> None:
    """y = x @ the first columns of a matrix."""
    if len(y) < TILE:
        for j in range(len(y)):
            y[j] = 0
            for i in range(len(x)):
                y[j] += x[i] * float32(matrix[i, j])
        return
    # A matrix one tile wide is a single run of memory. A wider one is a run for each row.
    ahead = 2_048 if matrix.shape[1] == TILE else 3 * LINE_BYTES
    for column in range(0, len(y), TILE):
        _tile(x, matrix, y, min(column, len(y) - TILE), ahead)


@compiled
def tiled_product(x: Array, tiles: Array, y: Array) -> None:
    for start in range(0, len(y), TILE):
        product(x, tiles[start // TILE], y[start : start + TILE])
