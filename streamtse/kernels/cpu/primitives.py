"""What the kernels ask of Numba: two decorators, pointers and atomic counters.

Pointers, because loops over them compile quickly and vectorise, which loops over slices may not.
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
    "fastmath": {"reassoc", "contract", "arcp", "nsz"},  # NaN must spread, for the runtime to see
    "error_model": "numpy",
    "_nrt": False,  # no allocator, and so no reference counts for threads to fight over
}
give_way = ExternalFunction("SwitchToThread" if os.name == "nt" else "sched_yield", numba.int32())
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


def inner(function: Any) -> Any:
    """A function that only kernels call."""
    return register_jitable(**OPTIONS, no_cfunc_wrapper=True)(function)


def kernel(function: Any) -> Any:
    if numba.config.DISABLE_JIT:
        raise BackendError("This bundle's kernels must be compiled. Unset NUMBA_DISABLE_JIT.")
    # Numba's cache watches only a function's own file, and not those of what it calls.
    function.__qualname__ += hashlib.sha256(_SOURCES).hexdigest()[:12]
    compiled = numba.njit(function, nogil=True, **OPTIONS)
    enable_caching(compiled)
    return compiled


@intrinsic
def at(typing: Any, pointer: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.gep(values[0], values[1:])

    return pointer(pointer, numba.int64), generate


@intrinsic
def view(typing: Any, source: Any, dtype: Any) -> Any:
    """An array, an address or a pointer, as a pointer to this type."""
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
    """Return a counter's value, and then add to it. With None, only read it."""
    reads = added == numba.none

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if reads:
            return builder.load_atomic(values[0], "acquire", 8)
        return builder.atomic_rmw("add", values[0], values[1], "acq_rel")

    return numba.int64(counter, added if reads else numba.int64), generate


@intrinsic
def greater(typing: Any, a: Any, b: Any) -> Any:
    """A maximum that vectorises. It may lose a NaN."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType()] * 2)
        maximum = cgutils.get_or_insert_function(builder.module, kind, "llvm.maxnum.f32")
        return builder.call(maximum, values, fastmath=("nnan", "nsz"))

    return numba.float32(numba.float32, numba.float32), generate
