"""The building blocks that the kernels need from Numba: decorators, pointers and atomic counters.

The kernels use raw pointers because loops over them compile quickly and vectorise, which loops over
array slices may not.
"""

import hashlib
import os
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.functions import ExternalFunction
from numba.core.types.misc import CPointer
from numba.extending import intrinsic, register_jitable

from streamtse.errors import BackendError
from streamtse.kernels.cpu.caching import enable_caching

Pointer = Any
OPTIONS = {
    # No "nnan": a NaN must reach the output, where the runtime detects it.
    "fastmath": {"reassoc", "contract", "arcp", "nsz"},
    "error_model": "numpy",
    "_nrt": False,  # no allocator, and so no reference counts for threads to contend for
}
yield_cpu = ExternalFunction("SwitchToThread" if os.name == "nt" else "sched_yield", numba.int32())
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


def inner(function: Any) -> Any:
    """Decorate a function that is called only from compiled code."""
    return register_jitable(**OPTIONS, no_cfunc_wrapper=True)(function)


def kernel(function: Any) -> Any:
    """Decorate a function that Python calls. It is cached on disk, and runs without the GIL."""
    if numba.config.DISABLE_JIT:
        raise BackendError("This bundle's kernels must be compiled. Unset NUMBA_DISABLE_JIT.")
    # Numba notices a change only in a function's own file, and not in the files that it calls.
    # So the name, which keys the cache, includes a hash of all of the kernels' sources.
    function.__qualname__ += hashlib.sha256(_SOURCES).hexdigest()[:12]
    compiled = numba.njit(function, nogil=True, **OPTIONS)
    enable_caching(compiled)
    return compiled


@intrinsic
def at(typing: Any, pointer: Any, index: Any) -> Any:
    """Return `pointer + index`, counted in elements."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.gep(values[0], values[1:])

    return pointer(pointer, numba.int64), generate


@intrinsic
def view(typing: Any, source: Any, dtype: Any) -> Any:
    """Cast an array, an integer address or a pointer to a pointer to `dtype`."""
    wanted = CPointer(dtype.instance_type)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = values[0]
        if isinstance(source, types.Array):
            value = context.make_array(source)(context, builder, value).data
        convert = builder.inttoptr if isinstance(source, types.Integer) else builder.bitcast
        return convert(value, context.get_value_type(wanted))

    return wanted(source, dtype), generate


@intrinsic
def atomic(typing: Any, counter: Any, added: Any) -> Any:
    """Atomically add to an int64 counter, and return its old value. With None, only read it."""
    reads = added == numba.none

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if reads:
            return builder.load_atomic(values[0], "acquire", 8)
        return builder.atomic_rmw("add", values[0], values[1], "acq_rel")

    return numba.int64(counter, added if reads else numba.int64), generate


@intrinsic
def greater(typing: Any, a: Any, b: Any) -> Any:
    """Return the larger of two floats, in a form that vectorises. It may drop a NaN."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType()] * 2)
        maximum = cgutils.get_or_insert_function(builder.module, kind, "llvm.maxnum.f32")
        return builder.call(maximum, values, fastmath=("nnan", "nsz"))

    return numba.float32(numba.float32, numba.float32), generate
