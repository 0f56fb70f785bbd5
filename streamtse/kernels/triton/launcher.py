"""Compiles and launches Triton kernels on PyTorch's tensors, and chooses their tile sizes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from streamtse.kernels.triton.compiler import capability, compile_kernel, kernel_function
from streamtse.runtime.kernel_specs import KernelSource

Argument = Tensor | int | None
State = Mapping[str, Tensor]
POINTERS = {
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
SMALLEST_TILE = 16  # of a matrix product, on each axis
FIRST_WITH_TENSOR_CORES = 80  # in Triton


@dataclass(frozen=True)
class Tuning:
    """Sizes that affect only speed. They were chosen by counting, and have not been tuned."""

    few_rows: int = 2  # up to this many, a linear layer uses no tensor cores
    weights_per_block: int = 4096  # of such a layer
    busy_blocks: int = 96  # a matrix product takes the largest tiles that give this many
    tile_values: int = 4096  # of a matrix product's input, loaded at a time
    stages: int = 3
    step_blocks: int = 128
    attention_blocks: int = 256  # attention splits its keys until it has this many
    queries: int = 16
    keys: int = 64
    attention_warps: int = 4
    attention_stages: int = 1
    step_keys: int = 128
    step_warps: int = 8
    step_projects: bool = True  # whether a step's attention projects its own query
    merge_columns: int = 4
    merge_warps: int = 4
    logits_per_warp: int = 1024  # of sampling
    lstm_units: int = 2
    overlap: int = 2  # see `common`


class Tile(NamedTuple):
    """The part of a matrix product that one thread block computes."""

    ROWS: int
    COLUMNS: int
    DEPTH: int


def span(size: int, least: int = 1) -> int:
    """Round up to a power of two, which the length of each of Triton's ranges must be."""
    return max(triton.next_power_of_2(size), least)


class Launcher:
    """Launches kernels on the current CUDA stream, or on the CPU in Triton's interpreter.

    `gpu` is the architecture to compile for, such as "sm90".
    """

    def __init__(self, gpu: str, tuning: Tuning | None = None) -> None:
        self.gpu, self.tuning = gpu, tuning or Tuning()
        self.has_tensor_cores = capability(gpu) >= FIRST_WITH_TENSOR_CORES
        self._compiled: dict[str, Any] = {}

    def stand_in(
        self,
        part: str,
        run: Callable[..., Tensor],
        inputs: Sequence[Tensor | None],
        shape: tuple[int, ...],
    ) -> Tensor:
        """Return `run(*inputs)`: a pass of a model's `part`, whose result has `shape`.

        Besides `inputs`, it may use only weights and a stream's state. An export overrides this, to
        mark where its graph is to be split.
        """
        return run(*(x if x is None else x.contiguous() for x in inputs))

    def empty(self, like: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return scratch memory on the device of `like`."""
        return torch.empty(shape, dtype=dtype, device=like.device)

    def tile(self, rows: int, columns: int, depth: int, batches: int = 1) -> Tile:
        """Choose the tile for `batches` products of [rows, depth] and [depth, columns]."""
        if not self.has_tensor_cores:  # the whole tile is then in registers
            return Tile(SMALLEST_TILE, 32, SMALLEST_TILE)
        return _tile(self.tuning, rows, columns, depth, batches)

    def __call__(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        *arguments: Argument,
        warps: int = 4,
        stages: int = 0,
        early: bool = True,
        **sizes: Any,
    ) -> None:
        """Launch `kernel`. Unless `early` is off, it may start before the last launch has ended."""
        source = KernelSource(
            function=f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}",
            types=[_type_of(argument) for argument in arguments],
            sizes=sizes | {"OVERLAP": self.tuning.overlap},
            warps=warps,
            stages=stages or self.tuning.stages,
            early=early and self.tuning.overlap > 0,
        )
        self.launch(source, (*grid, 1, 1)[:3], arguments)

    def launch(
        self, source: KernelSource, grid: tuple[int, ...], arguments: tuple[Argument, ...]
    ) -> None:
        """Compile `source` if that has not been done yet, and enqueue it."""
        # The kernels are compiled for aligned and dense tensors, and would read others wrongly.
        tensors = (x for x in arguments if isinstance(x, Tensor))
        assert all(x.is_contiguous() and x.data_ptr() % 16 == 0 for x in tensors), source
        kernel, key = kernel_function(source), str(source)
        if not isinstance(kernel, triton.JITFunction):
            interpret(source, grid, arguments)
            return
        if key not in self._compiled:
            self._compiled[key] = compile_kernel(source, self.gpu)
        sizes = (source["sizes"][name] for name in kernel.arg_names[len(arguments) :])
        self._compiled[key][grid](*arguments, *sizes)


def interpret(source: KernelSource, grid: tuple[int, ...], arguments: Sequence[Argument]) -> None:
    """Run a launch on the CPU. TRITON_INTERPRET must have been set when Triton was imported."""
    kernel_function(source)[grid](*arguments, **source["sizes"] | {"OVERLAP": 0})


def _type_of(argument: Argument) -> str:
    if isinstance(argument, Tensor):
        return POINTERS[argument.dtype]
    return "constexpr" if argument is None else "i32"


@cache
def _tile(tuning: Tuning, rows: int, columns: int, depth: int, batches: int) -> Tile:
    for most in ((64, 128), (64, 64), (32, 64), (32, 32), (16, 32), (16, 16)):
        height = min(most[0], span(rows, SMALLEST_TILE))
        width = min(most[1], span(columns, SMALLEST_TILE))
        if batches * triton.cdiv(rows, height) * triton.cdiv(columns, width) >= tuning.busy_blocks:
            break
    deepest = min(tuning.tile_values // height, 2 * tuning.tile_values // width)
    return Tile(height, width, min(deepest, span(depth, SMALLEST_TILE)))
