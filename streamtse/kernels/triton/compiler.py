"""Compiles a bundle's kernels to cubins. This needs Triton, but no GPU and no torch."""

import dataclasses
import importlib.util
import os
import re
from pathlib import Path
from typing import Any

from streamtse.isolation import isolated
from streamtse.runtime.kernel_specs import CompiledKernel, KernelSource, KernelStep


def has_triton() -> bool:
    """Return whether Triton is installed."""
    return importlib.util.find_spec("triton") is not None


def compile_kernels(step: KernelStep, gpu: str, folder: Path) -> KernelStep:
    """Compile a step's kernels for an architecture such as "sm89", writing cubins to `folder`.

    It runs in a subprocess, and returns the step with what the runtime needs to launch them.
    """
    compiled = isolated("compiling kernels", _compile, step, gpu, folder)
    return dataclasses.replace(step, compiled=compiled, chosen_on=None)


def _compile(step: KernelStep, gpu: str, folder: Path) -> dict[str, CompiledKernel]:
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["TRITON_DEFAULT_FP_FUSION"] = "1"
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from streamtse.kernels.triton import decode

    target, compiled = GPUTarget("cuda", int(gpu.removeprefix("sm")), 32), {}
    for cubin, source in step.sources.items():
        function = getattr(decode, source["function"])
        types = source["pointers"] + ["constexpr"] * len(source["sizes"])
        # Every buffer is aligned, which lets loads be 16 bytes wide.
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(source["pointers"]))}
        signature = dict(zip(function.arg_names, types, strict=True))
        kernel = triton.compile(
            ASTSource(function, signature, source["sizes"], aligned),
            target=target,
            options={"num_warps": source["warps"]},
        )
        (folder / cubin).write_bytes(kernel.asm["cubin"])
        parameters = set(re.findall(rf"{source['function']}_param_\d+", kernel.asm["ptx"]))
        compiled[cubin] = CompiledKernel(
            parameters=len(parameters), shared_bytes=kernel.metadata.shared
        )
    return compiled


def compile_kernel(source: KernelSource, gpu: str) -> Any:
    """Compile one kernel for an architecture such as "sm89", or fetch it from Triton's cache."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    module, name = source["function"].split(".")
    function = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    signature = dict.fromkeys(function.arg_names, "constexpr")
    signature |= zip(function.arg_names, source["pointers"], strict=False)
    constants = {key: source["sizes"].get(key) for key, x in signature.items() if x == "constexpr"}
    # Every buffer is aligned, which lets loads be 16 bytes wide.
    pointers = (index for index, kind in enumerate(source["pointers"]) if kind.startswith("*"))
    aligned = {(index,): [["tt.divisibility", 16]] for index in pointers}
    return triton.compile(
        ASTSource(function, signature, constants, aligned),
        target=GPUTarget("cuda", int(gpu.removeprefix("sm")), 32),
        options={
            "num_warps": source["warps"],
            "enable_fp_fusion": True,
            "num_stages": source["stages"],
            "launch_pdl": source["early"],
        },
    )
