"""Compiles the kernels for an architecture. This needs Triton, but no GPU and no torch."""

import dataclasses
import hashlib
import importlib.util
import os
import re
from pathlib import Path
from typing import Any

from streamtse.isolation import isolated
from streamtse.runtime.kernel_specs import CompiledKernel, GpuKernels, KernelSource

FIRST_WITH_OVERLAP = 90
DEVICE_MODULES = ("common", "linear", "attention", "sequence", "convolution", "levels")


def has_triton() -> bool:
    """Return whether Triton is installed."""
    return importlib.util.find_spec("triton") is not None


def capability(gpu: str) -> int:
    """Return the number of an architecture such as "sm89"."""
    return int(gpu.removeprefix("sm"))


def source_hash() -> str:
    """Hash the kernels' source. Launches that were planned for other source cannot be compiled."""
    texts = (Path(__file__).with_name(f"{name}.py").read_text("utf-8") for name in DEVICE_MODULES)
    return hashlib.sha256("".join(texts).encode()).hexdigest()


def kernel_function(source: KernelSource) -> Any:
    """Return the Triton function that `source` names."""
    module, _, name = source["function"].partition(".")
    assert module in DEVICE_MODULES, module  # the name may come from a bundle
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)


def compile_kernel(source: KernelSource, gpu: str) -> Any:
    """Compile one kernel for an architecture such as "sm89", or fetch it from Triton's cache."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    function, overlaps = kernel_function(source), capability(gpu) >= FIRST_WITH_OVERLAP
    sizes = source["sizes"] if overlaps else source["sizes"] | {"OVERLAP": 0}
    signature = dict.fromkeys(function.arg_names, "constexpr")
    signature |= zip(function.arg_names, source["types"], strict=False)
    constants = {name: sizes.get(name) for name, kind in signature.items() if kind == "constexpr"}
    # Every buffer is aligned, which lets loads be 16 bytes wide.
    pointers = (index for index, kind in enumerate(source["types"]) if kind.startswith("*"))
    aligned = {(index,): [["tt.divisibility", 16]] for index in pointers}
    return triton.compile(
        ASTSource(function, signature, constants, aligned),
        target=GPUTarget("cuda", capability(gpu), 32),
        options={
            "num_warps": source["warps"],
            "num_stages": source["stages"],
            "enable_fp_fusion": True,
            "launch_pdl": source["early"] and overlaps,
        },
    )


def write_cubins(kernels: GpuKernels, gpu: str, folder: Path) -> GpuKernels:
    """Compile a bundle's kernels into `folder`, in a subprocess, and add what launches need."""
    compiled = isolated("compiling kernels", _write_cubins, kernels.sources, gpu, folder)
    return dataclasses.replace(kernels, compiled=compiled)


def _write_cubins(
    sources: dict[str, KernelSource], gpu: str, folder: Path
) -> dict[str, CompiledKernel]:
    os.environ.pop("TRITON_INTERPRET", None)
    compiled = {}
    for cubin, source in sources.items():
        kernel = compile_kernel(source, gpu)
        (folder / cubin).write_bytes(kernel.asm["cubin"])
        compiled[cubin] = CompiledKernel(
            name=kernel.name,
            parameters=len(set(re.findall(rf"{kernel.name}_param_\d+", kernel.asm["ptx"]))),
            shared_bytes=kernel.metadata.shared,
            early=kernel.metadata.launch_pdl,
        )
    return compiled
