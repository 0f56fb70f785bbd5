"""TensorRT's runtime and ONNX Runtime's CUDA provider, over the simulated driver."""

import math
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import sympy
from onnxruntime import InferenceSession

WORKSPACE_BYTES = 4096


def cpu_session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return InferenceSession(path, options, ["CPUExecutionProvider"])


class OnTheCard:
    def __del__(self):
        self.driver.calls["destroyed with no context"] += not self.driver.contexts


class Engine(OnTheCard):
    """Runs the ONNX graph that the real engine was built from."""

    device_memory_size_v2 = WORKSPACE_BYTES

    def __init__(self, library, path):
        self.library, self.driver, self.session = library, library.driver, cpu_session(path)
        graph = onnx.load(path, load_external_data=False).graph
        self.inputs = [value.name for value in graph.input]
        self.tensors = {
            value.name: (
                onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type),
                [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim],
            )
            for value in (*graph.input, *graph.output)
        }
        self.aliases = {n.output[0]: n.input[0] for n in graph.node if n.op_type == "TensorScatter"}
        self.num_io_tensors = len(self.tensors)
        self.get_tensor_name = list(self.tensors).__getitem__

    def create_runtime_config(self):
        return RuntimeConfig(self.library)

    def create_execution_context(self, config):
        assert self.driver.contexts, "no CUDA context is current"
        # Any other strategy swaps kernels in mid-run, so that two runs may differ.
        assert config.dynamic_shapes_kernel_specialization_strategy.name == "NONE"
        if not config.cache.kernels:
            self.driver.calls["engine compilation"] += 1
            config.cache.kernels = f"kernels for {self.driver.version}".encode()
        return Context(self, self.driver)


class RuntimeConfig:
    def __init__(self, library):
        strategies = library.DynamicShapesKernelSpecializationStrategy
        self.dynamic_shapes_kernel_specialization_strategy = strategies.LAZY
        self.create_runtime_cache = partial(RuntimeCache, library.driver)

    def set_execution_context_allocation_strategy(self, strategy):
        assert strategy.name == "USER_MANAGED"

    def set_runtime_cache(self, cache):
        self.cache = cache
        return True


class RuntimeCache:
    """Holds what TensorRT-RTX has compiled, which suits one driver only."""

    def __init__(self, driver):
        self.driver, self.kernels = driver, b""

    def serialize(self):
        assert self.driver.contexts, "no CUDA context is current"
        return self.kernels

    def deserialize(self, blob):
        if self.driver.contexts and blob == f"kernels for {self.driver.version}".encode():
            self.kernels = blob
        return bool(self.kernels)


class Context(OnTheCard):
    def __init__(self, engine, driver):
        self.engine, self.driver, self.addresses, self.has_memory = engine, driver, {}, False
        self.sizes = {}

    def set_input_shape(self, name, shape):
        for formula, size in zip(self.engine.tensors[name][1], shape, strict=True):
            if isinstance(formula, str):
                (self.sizes[sympy.sympify(formula).free_symbols.pop()],) = sympy.solve(
                    f"{formula} - {size}"
                )
            elif formula != size:
                return False
        return True

    def place(self, name):
        """A tensor's type, shape and address, or None if they are unset or overrun its buffer."""
        dtype, formulas = self.engine.tensors[name]
        shape = [sympy.sympify(x).subs(self.sizes) if isinstance(x, str) else x for x in formulas]
        if name in self.addresses and all(getattr(x, "is_number", True) for x in shape):
            shape, address = list(map(int, shape)), self.addresses[name]
            if self.driver.holds("device", address, math.prod(shape) * dtype.itemsize):
                return dtype.type, shape, address
        return None

    def set_device_memory(self, address, size):
        self.has_memory = self.driver.holds("device", address, WORKSPACE_BYTES)

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return address % 256 == 0 and self.driver.holds("device", address, 1)

    def is_stream_capturable(self, stream):
        return self.engine.library.capture != "declines"

    def execute_async_v3(self, stream):
        engine, at = self.engine, self.addresses
        places = {name: self.place(name) for name in engine.tensors}
        if not (self.has_memory and self.driver.contexts and all(places.values())):
            return False
        inputs = {at[name]: name for name in engine.inputs}
        shared = {
            name: inputs[at[name]] for name in at.keys() - engine.inputs if at[name] in inputs
        }
        if shared != engine.aliases:
            return False
        if engine.library.capture == "breaks" and self.driver.cuStreamSynchronize(stream)[0]:
            return False
        binding = engine.session.io_binding()
        for name, place in places.items():
            bind = binding.bind_input if name in engine.inputs else binding.bind_output
            bind(name, "cpu", 0, *place)
        self.driver.calls["engine launch"] += 1
        self.driver.enqueue(stream, partial(engine.session.run_with_iobinding, binding))
        return True


class TensorRT:
    def __init__(self, driver, real):
        self.driver, self.capture, self.graphs = driver, "works", {}  # plan -> its ONNX file
        self.__version__, self.__spec__, self.Logger = real.__version__, real.__spec__, real.Logger
        self.DynamicShapesKernelSpecializationStrategy = (
            real.DynamicShapesKernelSpecializationStrategy
        )
        self.ExecutionContextAllocationStrategy = real.ExecutionContextAllocationStrategy

    def Runtime(self, logger):
        return self

    def deserialize_cuda_engine(self, plan):
        return Engine(self, self.graphs[plan]) if plan in self.graphs else None


def any_session(driver, path, options, providers, enable_fallback):
    assert not enable_fallback
    if providers[0][0] == "CUDAExecutionProvider":
        return CudaSession(driver, path, options)
    return InferenceSession(path, options, providers)


class CudaSession:
    def __init__(self, driver, path, options):
        self.driver, self.session = driver, cpu_session(path)
        # The real library puts whatever reads a Shape on the CPU, and then rejects the session.
        nodes = onnx.load(path, load_external_data=False).graph.node
        with suppress(RuntimeError):  # the option is not set
            forbidden = options.get_session_config_entry("session.disable_cpu_ep_fallback") == "1"
            if forbidden and any(node.op_type == "Shape" for node in nodes):
                raise ValueError("This session contains graph nodes that are assigned to the CPU")

    def get_providers(self):
        return ["CUDAExecutionProvider", "CPUExecutionProvider"]

    def io_binding(self):
        binding = self.session.io_binding()

        def on_host(bind):
            def checked(name, device, index, dtype, shape, address):
                size = math.prod(shape) * np.dtype(dtype).itemsize
                assert device == "cuda" and self.driver.holds("device", address, size)
                bind(name, "cpu", index, dtype, shape, address)

            return checked

        return SimpleNamespace(
            real=binding,
            bind_input=on_host(binding.bind_input),
            bind_output=on_host(binding.bind_output),
        )

    def run_with_iobinding(self, binding):
        self.session.run_with_iobinding(binding.real)
