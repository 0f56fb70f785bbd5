"""Stands in for `cuda.bindings.driver`, and refuses what a real driver would, or more.

Work is only queued until a stream is synchronised, and new memory is full of NaNs, so that a
missing wait or a missing clear gives a wrong result.
"""

import ctypes
import dataclasses
import itertools
import threading
from collections import Counter
from contextlib import suppress

import numpy as np
import torch
from cuda.bindings import driver as real

from streamtse.export.target import local_device
from streamtse.kernels.triton.launcher import POINTERS, interpret

Status = real.CUresult
NO_REAL_GPU = local_device() is None
CONTEXT = 7
CONTEXT_FREE = ("cuInit", "cuDevice", "cuDriver", "cuCtxPush")
REFUSED_IN_CAPTURE = ("cuMemAlloc", "cuMemFree", "cuMemHostAlloc", "cuStreamSynchronize")
POINTEES = {name: dtype for dtype, name in POINTERS.items()}
DEFAULT_SHARED_BYTES, MOST_SHARED_BYTES = 48 * 1024, 99 * 1024


class Refused(Exception):
    pass


def require(condition, status="INVALID_VALUE"):
    if not condition:
        raise Refused(getattr(Status, f"CUDA_ERROR_{status}"))


def placeholder_cubins(kernels, gpu, folder):
    """Stand in for `write_cubins`, which takes a minute. The driver interprets each kernel."""
    compiled = {}
    for cubin, source in kernels.sources.items():
        name = source["function"].partition(".")[2]
        (folder / cubin).write_bytes(f"\x7fELF {cubin} .text.{name}\0".encode())
        parameters = sum(kind != "constexpr" for kind in source["types"]) + 2
        early = source["early"] and gpu == "sm90"
        compiled[cubin] = {
            "name": name,
            "parameters": parameters,
            "shared_bytes": 60_000,
            "early": early,
        }
    return dataclasses.replace(kernels, compiled=compiled)


class Driver:
    def __init__(self):
        self.card, self.capability = "Simulated GPU", (8, 9)
        self.version = 13_000
        self.free_bytes, self.retained = 1 << 30, 0
        self.calls = Counter()
        self.live = {}  # handle or address -> (kind, what it stands for)
        self.kernel_sources = {}  # cubin -> how it was compiled
        self._shared_limits = {}
        self._capturing = {}
        self._handles = itertools.count(100)
        self._thread = threading.local()

    @property
    def contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    def __getattr__(self, name):
        if name.startswith("CU"):  # types and constants
            return getattr(real, name)
        if not name.startswith("cu"):
            raise AttributeError(name)

        def call(*arguments):
            if NO_REAL_GPU:
                # The real bindings check the arguments' types before they miss the driver.
                with suppress(RuntimeError):
                    getattr(real, name)(*arguments)
            self.calls[name] += 1
            try:
                require(name.startswith(CONTEXT_FREE) or self.contexts, "INVALID_CONTEXT")
                capturing = threading.get_ident() in self._capturing
                require(
                    not capturing or name not in REFUSED_IN_CAPTURE, "STREAM_CAPTURE_UNSUPPORTED"
                )
                value = getattr(self, f"_{name[2:]}")(*arguments)
            except Refused as refusal:
                return refusal.args
            return (Status.CUDA_SUCCESS,) if value is None else (Status.CUDA_SUCCESS, value)

        return call

    def create(self, kind, thing, handle=None):
        handle = handle or next(self._handles)
        self.live[handle] = kind, thing
        return handle

    def get(self, kind, handle):
        require(self.live.get(handle, [None])[0] == kind, "INVALID_HANDLE")
        return self.live[handle][1]

    def destroy(self, kind, handle):
        self.get(kind, handle)
        del self.live[handle]

    def holds(self, kind, address, size):
        return any(
            found == kind and start <= address and address + size <= start + len(memory)
            for start, (found, memory) in list(self.live.items())
        )

    def enqueue(self, stream, work):
        capture = self._capturing.get(threading.get_ident())
        queue = capture[1] if capture and capture[0] == stream else self.get("stream", stream)
        queue.append(work)

    def _Init(self, flags):
        pass

    def _DriverGetVersion(self):
        return self.version

    def _DeviceTotalMem(self, device):
        return 24 << 30

    def _DeviceGetCount(self):
        return 1

    def _DeviceGet(self, index):
        return index

    def _DeviceGetName(self, length, device):
        return self.card.encode().ljust(length, b"\0")

    def _DeviceGetAttribute(self, attribute, device):
        return self.capability[attribute.name.endswith("MINOR")]

    def _DevicePrimaryCtxRetain(self, device):
        self.retained += 1
        return CONTEXT

    def _DevicePrimaryCtxRelease(self, device):
        self.retained -= 1

    def _CtxPushCurrent(self, context):
        require(context == CONTEXT and self.retained, "INVALID_CONTEXT")
        self.contexts.append(context)

    def _CtxPopCurrent(self):
        return self.contexts.pop()

    def _allocate(self, kind, size):
        require(size > 0)
        memory = np.full(size + 256, 255, np.uint8)
        memory = memory[-memory.ctypes.data % 256 :][:size]
        return self.create(kind, memory, memory.ctypes.data)

    def _MemAlloc(self, size):
        require(size <= self.free_bytes, "OUT_OF_MEMORY")
        return self._allocate("device", size)

    def _MemHostAlloc(self, size, flags):
        return self._allocate("pinned", size)

    def _MemFree(self, address):
        self.destroy("device", address)

    def _MemFreeHost(self, address):
        self.destroy("pinned", address)

    def _copy(self, to, source, size, stream, *on_device):
        require(all(self.holds("device", address, size) for address in on_device))
        self.enqueue(stream, lambda: ctypes.memmove(to, source, size))

    def _MemcpyHtoDAsync(self, to, source, size, stream):
        if not self.holds("pinned", source, size):
            self.calls["pageable copy"] += 1
            self.calls["pageable bytes"] += size
            source = ctypes.string_at(source, size)
        self._copy(to, source, size, stream, to)

    def _MemcpyDtoHAsync(self, to, source, size, stream):
        self.calls["pageable copy"] += not self.holds("pinned", to, size)
        self._copy(to, source, size, stream, source)

    def _MemcpyDtoDAsync(self, to, source, size, stream):
        self._copy(to, source, size, stream, to, source)

    def _Memcpy2DAsync(self, copy, stream):
        on_device = real.CUmemorytype.CU_MEMORYTYPE_DEVICE
        require(copy.srcMemoryType == copy.dstMemoryType == on_device)
        require(0 < copy.WidthInBytes <= min(copy.srcPitch, copy.dstPitch))
        for row in range(copy.Height):
            to = int(copy.dstDevice) + row * copy.dstPitch
            source = int(copy.srcDevice) + row * copy.srcPitch
            self._MemcpyDtoDAsync(to, source, copy.WidthInBytes, stream)

    def _MemsetD8Async(self, address, value, size, stream):
        require(self.holds("device", address, size))
        self.enqueue(stream, lambda: ctypes.memset(address, value, size))

    def _StreamCreate(self, flags):
        return self.create("stream", [])

    def _StreamDestroy(self, stream):
        self.destroy("stream", stream)

    def _StreamSynchronize(self, stream):
        queue = self.get("stream", stream)
        while queue:
            queue.pop(0)()

    def _StreamBeginCapture(self, stream, mode):
        self.get("stream", stream)
        self._capturing[threading.get_ident()] = stream, []

    def _StreamEndCapture(self, stream):
        return self.create("graph", self._capturing.pop(threading.get_ident())[1])

    def _GraphInstantiate(self, graph, flags):
        return self.create("executable", self.get("graph", graph))

    def _GraphLaunch(self, executable, stream):
        self.get("stream", stream).extend(self.get("executable", executable))

    def _GraphDestroy(self, graph):
        self.destroy("graph", graph)

    def _GraphExecDestroy(self, executable):
        self.destroy("executable", executable)

    def _ModuleLoadData(self, cubin):
        require(cubin[:4] == b"\x7fELF", "INVALID_IMAGE")
        return self.create("module", cubin)

    def _ModuleUnload(self, module):
        self.destroy("module", module)

    def _ModuleGetFunction(self, module, name):
        require(b".text." + name + b"\0" in self.get("module", module), "NOT_FOUND")
        return module

    def _FuncSetAttribute(self, function, attribute, value):
        require(attribute.name.endswith("MAX_DYNAMIC_SHARED_SIZE_BYTES"))
        require(value <= MOST_SHARED_BYTES)
        self._shared_limits[function] = value

    def _LaunchKernelEx(self, config, function, table, extra):
        source = self.kernel_sources[self.get("module", function)]
        threads = config.blockDimX, config.blockDimY, config.blockDimZ
        grid = config.gridDimX, config.gridDimY, config.gridDimZ
        require(threads == (32 * source["warps"], 1, 1) and not extra)
        require(min(grid) > 0 and max(grid[1:]) < 2**16)
        require(config.sharedMemBytes <= self._shared_limits.get(function, DEFAULT_SHARED_BYTES))
        require(not config.numAttrs or self.capability >= (9, 0), "NOT_SUPPORTED")
        count = sum(kind != "constexpr" for kind in source["types"])
        cells = iter((ctypes.c_uint64 * (count + 2)).from_address(table))
        arguments = [
            None if kind == "constexpr" else self._argument(kind, next(cells))
            for kind in source["types"]
        ]
        require([ctypes.c_uint64.from_address(cell).value for cell in cells] == [0, 0])
        self.enqueue(int(config.hStream), lambda: interpret(source, grid, arguments))

    def _argument(self, kind, cell):
        if kind == "i32":
            return ctypes.c_int32.from_address(cell).value
        address = ctypes.c_uint64.from_address(cell).value
        require(address % 16 == 0 and self.holds("device", address, 1), "ILLEGAL_ADDRESS")
        # The interpreter works on raw addresses, so a tensor of the first cell will do.
        dtype = POINTEES[kind]
        return torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype=dtype)
