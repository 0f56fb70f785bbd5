"""The CUDA driver, through `cuda-bindings`."""

import ctypes
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import numpy as np

from streamtse.errors import BackendError
from streamtse.extras import install_command
from streamtse.runtime.backends.base import Array

NON_BLOCKING_STREAM = 1


class Device:
    """One GPU, used in its primary context: the one that PyTorch and CUDA's runtime use too."""

    _process: ClassVar[int | None] = None  # the one that initialised the driver

    def __init__(self, index: int) -> None:
        self.check_process()
        self.index = index
        try:
            self.driver = importlib.import_module("cuda.bindings.driver")
        except ImportError as error:
            raise BackendError(
                f"A GPU needs cuda-bindings. Run: {install_command('gpu')}"
            ) from error
        try:
            self.call("cuInit", 0)
            count = self.call("cuDeviceGetCount")
        except (RuntimeError, BackendError) as error:  # with no driver, the bindings raise
            raise BackendError(
                "No NVIDIA driver or GPU was found. Check that `nvidia-smi` lists a card."
            ) from error
        Device._process = os.getpid()
        if index >= count:
            raise BackendError(f"There is no GPU cuda:{index}. Choose one below cuda:{count}.")
        self.handle = self.call("cuDeviceGet", index)
        self.name: str = self.call("cuDeviceGetName", 256, self.handle).split(b"\0")[0].decode()
        self.architecture = f"sm{self._capability('MAJOR')}{self._capability('MINOR')}"
        self.memory_bytes: int = self.call("cuDeviceTotalMem", self.handle)
        major, rest = divmod(self.call("cuDriverGetVersion"), 1000)
        self.cuda: tuple[int, int] = major, rest // 10  # the latest that the driver supports

    def _capability(self, part: str) -> int:
        name = f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}"
        attribute = getattr(self.driver.CUdevice_attribute, name)
        return self.call("cuDeviceGetAttribute", attribute, self.handle)

    @classmethod
    def inherited(cls) -> bool:
        """Whether this process was forked from one that had initialised the driver."""
        return cls._process not in (None, os.getpid())

    @classmethod
    def check_process(cls) -> None:
        """Raise if this process was forked after CUDA started."""
        if cls.inherited():
            raise BackendError(
                "CUDA cannot be used in a process that was forked after it started. Make the "
                "Extractor in each worker (with gunicorn, leave out --preload)."
            )

    def call(self, function: str, *arguments: Any) -> Any:
        """Call a driver function by name, and return its result. Raise if it fails."""
        self.check_process()
        status, *values = getattr(self.driver, function)(*arguments)
        if status != self.driver.CUresult.CUDA_SUCCESS:
            raise BackendError(
                f"{function} failed with {status.name}. Check the GPU's free memory and driver."
            )
        return values[0] if values else None


class Resources:
    """A stream, and all that one owner takes from the device. `close` undoes it all in reverse."""

    def __init__(self, device: Device) -> None:
        self.device, self.call = device, device.call
        self._context = self.call("cuDevicePrimaryCtxRetain", device.handle)
        self._undo = ExitStack()
        with self.current():
            self.stream = int(self._take("cuStreamCreate", "cuStreamDestroy", NON_BLOCKING_STREAM))

    @contextmanager
    def current(self) -> Iterator[None]:
        """Every call needs this. It leaves the thread's own context as it was."""
        self.call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent")

    def close(self) -> None:
        """Wait for the stream's work, and then free everything."""
        with self.current():
            self.wait()
            self._undo.close()
        self.call("cuDevicePrimaryCtxRelease", self.device.handle)

    def keep(self, item: Any) -> Any:
        """Hold a library's object until `close`, so that it outlives what was made from it."""
        self._undo.callback(lambda _: None, item)
        return item

    def keep_values(self, items: dict[str, Any]) -> dict[str, Any]:
        """Empty a dictionary at `close`: libraries' destructors need the context to be current."""
        self._undo.callback(items.clear)
        return items

    def _take(self, create: str, destroy: str, *arguments: Any) -> Any:
        handle = self.call(create, *arguments)
        self._undo.callback(self.call, destroy, handle)
        return handle

    def allocate(self, size: int) -> int:
        """Allocate `size` bytes on the device, and return their address."""
        return int(self._take("cuMemAlloc", "cuMemFree", max(size, 1)))

    def pinned(self, size: int) -> Array:
        """Allocate `size` bytes of page-locked host memory, as an array."""
        address = self._take("cuMemHostAlloc", "cuMemFreeHost", max(size, 1), 0)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(address)))

    def function(self, cubin: bytes, name: str, shared_bytes: int) -> Any:
        """Load a cubin, and return its kernel `name`, which may take so much shared memory."""
        module = self._take("cuModuleLoadData", "cuModuleUnload", cubin)
        function = self.call("cuModuleGetFunction", module, name.encode())
        attributes = self.device.driver.CUfunction_attribute
        limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.call("cuFuncSetAttribute", function, limit, shared_bytes)  # or it stops at 48 KB
        return function

    def upload(self, address: int, values: Array) -> None:
        """Enqueue a copy of `values` to the device."""
        self.call("cuMemcpyHtoDAsync", address, values.ctypes.data, values.nbytes, self.stream)

    def download(self, values: Array, address: int) -> None:
        """Enqueue a copy from the device into `values`."""
        self.call("cuMemcpyDtoHAsync", values.ctypes.data, address, values.nbytes, self.stream)

    def copy_rows(self, to: int, source: int, rows: int, size: int, pitch: int) -> None:
        """Enqueue a copy, within the device, of dense rows of `size` bytes to rows of `pitch`."""
        driver = self.device.driver
        copy = driver.CUDA_MEMCPY2D()
        copy.srcMemoryType = copy.dstMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
        copy.srcDevice, copy.srcPitch, copy.dstDevice, copy.dstPitch = source, size, to, pitch
        copy.WidthInBytes, copy.Height = size, rows
        self.call("cuMemcpy2DAsync", copy, self.stream)

    def wait(self) -> None:
        """Wait until all enqueued work is done."""
        self.call("cuStreamSynchronize", self.stream)

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Record what `enqueue` puts on the stream, and return what replays it."""
        # Relaxed, so that the host program's other threads may go on allocating.
        mode = self.device.driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self.call("cuStreamBeginCapture", self.stream, mode)
        try:
            enqueue()
        finally:
            graph = self._take("cuStreamEndCapture", "cuGraphDestroy", self.stream)
        executable = self._take("cuGraphInstantiate", "cuGraphExecDestroy", graph, 0)
        return lambda: self.call("cuGraphLaunch", executable, self.stream)
