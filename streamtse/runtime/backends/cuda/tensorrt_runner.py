"""Loads TensorRT engines and binds them to buffers."""

import dataclasses
import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from streamtse.cache import user_cache
from streamtse.errors import BackendError, BundleError, StreamTSEError
from streamtse.io.files import staged
from streamtse.runtime.backends.cuda.device import Resources
from streamtse.runtime.backends.cuda.tensorrt_library import RTX, import_tensorrt, logger
from streamtse.runtime.backends.cuda.workspace import Bound, Runner
from streamtse.runtime.manifest import Manifest, rebuild_command


def load_engines(
    folder: Path, manifest: Manifest, shared: Resources
) -> tuple[str, dict[str, Runner]]:
    """Load a bundle's engines. Return the library's description, and each graph's runner."""
    built, cure = manifest.engines, f"Run {rebuild_command(folder)}."
    assert built is not None
    try:
        trt = import_tensorrt(built.library, shared.device)
    except BackendError as error:
        raise BackendError(f"{error} To use another TensorRT: {cure}") from error
    found = dataclasses.replace(built, version=trt.__version__, gpu=shared.device.architecture)
    if found != built:
        raise BundleError(f"The engines were built with {built}, but this is {found}. {cure}")
    runtime = shared.keep(trt.Runtime(logger(trt)))
    runners: dict[str, Runner] = {}
    for graph in manifest.graphs:
        engine = runtime.deserialize_cuda_engine((folder / f"{graph}.plan").read_bytes())
        if engine is None:
            raise BundleError(
                f"{built} cannot load {graph}.plan on {shared.device.name}. Check the card's free "
                f"memory. If it has enough: {cure}"
            )
        arguments = trt, shared.keep(engine), graph, manifest.graphs[graph].inputs
        if built.library == RTX:
            key = f"{manifest.files[f'{graph}.plan']['sha256']} {shared.device.name}"
            runners[graph] = RtxRunner(*arguments, hashlib.sha256(key.encode()).hexdigest()[:24])
        else:
            runners[graph] = EngineRunner(*arguments)
    return f"{built.library} {built.version}", runners


class EngineRunner(Runner):
    """Runs one graph as a TensorRT engine."""

    def __init__(self, trt: Any, engine: Any, graph: str, inputs: list[str]) -> None:
        self._engine, self._graph, self._inputs = engine, graph, inputs
        self._config = trt.ExecutionContextAllocationStrategy.USER_MANAGED

    def bind(self, addresses: dict[str, int], resources: Resources) -> Bound:
        # A context for each workspace, because a captured graph holds on to its addresses.
        engine, graph = self._engine, self._graph
        size = engine.device_memory_size_v2
        memory = resources.allocate(size)
        context = resources.keep(engine.create_execution_context(self._config))
        _require(context is not None, f"make a context for {graph}")
        context.set_device_memory(memory, size)
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            _require(context.set_tensor_address(name, addresses[name]), f"bind {name}")

        def reshape(shapes: dict[str, list[int]]) -> None:
            for name in self._inputs:
                _require(context.set_input_shape(name, shapes[name]), f"resize {name}")

        return Bound(
            lambda stream: _require(context.execute_async_v3(stream), f"run {graph}"),
            lambda: self._capturable(context, resources),
            reshape=reshape,
        )

    def _capturable(self, context: Any, resources: Resources) -> bool:
        return True  # Standard TensorRT has no such query, so its capture is simply tried.


class RtxRunner(EngineRunner):
    """Runs a TensorRT-RTX engine, which compiles its kernels on the card, in up to 15 s.

    Those are shared by its contexts, and saved in the user's cache under the name `key`.
    """

    def __init__(self, trt: Any, engine: Any, graph: str, inputs: list[str], key: str) -> None:
        super().__init__(trt, engine, graph, inputs)
        strategy, self._config = self._config, engine.create_runtime_config()
        self._config.set_execution_context_allocation_strategy(strategy)
        # By default it swaps in other kernels as a stream runs, which can change a close token.
        strategies = trt.DynamicShapesKernelSpecializationStrategy
        self._config.dynamic_shapes_kernel_specialization_strategy = strategies.NONE
        self._cache, self._loaded = self._config.create_runtime_cache(), False
        self._file = (folder := user_cache()) and folder / "engines" / f"{graph}-{key}.kernels"
        with suppress(OSError):  # It also refuses kernels that were made with another driver.
            self._loaded = bool(self._file and self._cache.deserialize(self._file.read_bytes()))
        self._config.set_runtime_cache(self._cache)

    def warmed_up(self) -> None:
        if self._file and not self._loaded:
            with suppress(OSError, StreamTSEError):  # a read-only cache costs only time
                self._file.parent.mkdir(parents=True, exist_ok=True)
                with staged(self._file) as draft:
                    draft.write_bytes(self._cache.serialize())
            self._loaded = True

    def _capturable(self, context: Any, resources: Resources) -> bool:
        return context.is_stream_capturable(resources.stream)


def _require(succeeded: bool, action: str) -> None:
    if not succeeded:
        raise BackendError(f"TensorRT could not {action}. Its log above gives the reason.")
