"""Loads TensorRT engines and binds them to buffers."""

import dataclasses
from pathlib import Path
from typing import Any

from streamtse.errors import BackendError, BundleError
from streamtse.runtime.backends.cuda.device import Resources
from streamtse.runtime.backends.cuda.tensorrt_library import RTX, import_tensorrt, logger
from streamtse.runtime.backends.cuda.workspace import Bound, Runner
from streamtse.runtime.manifest import EngineBuild, Manifest, rebuild_command


def load_engines(
    folder: Path, manifest: Manifest, shared: Resources
) -> tuple[str, dict[str, Runner]]:
    """Load a bundle's engines. Return the library's description, and each graph's runner."""
    built, cure = manifest.engines, f"Run {rebuild_command(folder)}."
    assert built is not None
    try:
        trt = import_tensorrt(built.library)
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
                f"{built} cannot load {graph}.plan on {shared.device.name}. Check that the driver "
                f"suits it (580 or later for CUDA 13 packages). If it does: {cure}"
            )
        runners[graph] = EngineRunner(
            trt, built, shared.keep(engine), graph, manifest.graphs[graph].inputs
        )
    return f"{built.library} {built.version}", runners


class EngineRunner:
    """Runs one graph as a TensorRT engine."""

    def __init__(
        self, trt: Any, built: EngineBuild, engine: Any, graph: str, inputs: list[str]
    ) -> None:
        self._inputs = inputs
        self._engine, self._graph, self._rtx = engine, graph, built.library == RTX
        self._config = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if self._rtx:
            strategy, self._config = self._config, engine.create_runtime_config()
            self._config.set_execution_context_allocation_strategy(strategy)
            # RTX compiles kernels for each context, unless they share a cache.
            self._cache = self._config.create_runtime_cache()
            self._config.set_runtime_cache(self._cache)

    def bind(self, addresses: dict[str, int], resources: Resources) -> Bound:
        # A context for each workspace, because a captured graph holds on to its addresses.
        engine, graph, rtx = self._engine, self._graph, self._rtx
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
            # Standard TensorRT has no such query, so its capture is simply tried.
            lambda: not rtx or context.is_stream_capturable(resources.stream),
            reshape=reshape,
        )


def _require(succeeded: bool, action: str) -> None:
    if not succeeded:
        raise BackendError(f"TensorRT could not {action}. Its log above gives the reason.")
