"""Launches a bundle's compiled kernels in place of a graph. It needs neither torch nor Triton."""

from pathlib import Path

import numpy as np

from streamtse.runtime.backends.arena import Arena
from streamtse.runtime.backends.cuda.device import Resources
from streamtse.runtime.backends.cuda.workspace import Bound
from streamtse.runtime.kernel_specs import KernelStep
from streamtse.runtime.tensor_spec import TensorSpec

CONSTANTS = "kernels.npz"
WARP = 32


class KernelRunner:
    """Runs the decode step as a series of compiled kernels."""

    def __init__(self, folder: Path, step: KernelStep, shared: Resources) -> None:
        self._step = step
        self._functions = {
            cubin: shared.function((folder / cubin).read_bytes(), source["function"])
            for cubin, source in step.sources.items()
        }
        with np.load(folder / CONSTANTS, allow_pickle=False) as file:
            constants = dict(file)
        specs = {name: TensorSpec(list(x.shape), x.dtype.name) for name, x in constants.items()}
        self._constants = _allocate(specs, shared)
        for name, values in constants.items():
            shared.upload(self._constants[name], values)
        shared.wait()

    def bind(self, addresses: dict[str, int], resources: Resources) -> Bound:
        addresses = addresses | self._constants | _allocate(self._step.scratch, resources)
        launches = []
        for launch in self._step.launches:
            compiled = self._step.compiled[launch.cubin]
            # Triton appends pointers to scratch memory, which these kernels do not use.
            values = np.zeros(compiled["parameters"], np.uint64)
            values[: len(launch.arguments)] = [addresses[name] for name in launch.arguments]
            pointers = values.ctypes.data + 8 * np.arange(len(values), dtype=np.uint64)
            resources.keep((values, pointers))
            threads = WARP * self._step.sources[launch.cubin]["warps"]
            shape = (*launch.blocks, 1, threads, 1, 1, compiled["shared_bytes"])
            launches.append((self._functions[launch.cubin], shape, pointers.ctypes.data))

        def enqueue(stream: int) -> None:
            for function, shape, parameters in launches:
                resources.call("cuLaunchKernel", function, *shape, stream, parameters, 0)

        return Bound(enqueue, lambda: True, updates_state=True)


def _allocate(specs: dict[str, TensorSpec], resources: Resources) -> dict[str, int]:
    arena = Arena(specs)
    base = resources.allocate(arena.size)
    return {name: base + offset for name, offset in arena.offsets.items()}
