"""Stands in for `cuda.bindings.driver`, and refuses what a real driver would, or more.

Work is only queued until a stream is synchronised, and new memory is full of NaNs, so that a
missing wait or a missing clear gives a wrong result.
"""

import ctypes
import itertools
import threading
from collections import Counter
from contextlib import suppress

import numpy as np
import torch
from cuda.bindings import driver as real

from streamtse.export.target import local_device
from streamtse.kernels.triton import decode

Status = real.CUresult
NO_REAL_GPU = local_device() is None
CONTEXT = 7
CONTEXT_FREE = ("cuInit", "cuDevice", "cuCtxPush")
REFUSED_IN_CAPTURE = ("cuMemAlloc", "cuMemFree", "cuMemHostAlloc", "cuStreamSynchronize")
POINTEES = {"*fp32": torch.float32, "*fp16": torch.float16, "*i64": torch.int64}


class Refused(Exception):
    pass


def require(condition, status="INVALID_VALUE"):
    if not condition:
        raise Refused(getattr(Status, f"CUDA_ERROR_{status}"))


class Driver:
    CUresult = Status
    CUdevice_attribute = real.CUdevice_attribute
    CUstreamCaptureMode = real.CUstreamCaptureMode

    def __init__(self):
        self.card, self.capability = "Simulated GPU", (8, 9)
        self.free_bytes, self.retained = 1 << 30, 0
        self.calls = Counter()
        self.live = {}  # handle or address -> (kind, what it stands for)
        self.kernel_sources = {}  # cubin -> how it was compiled
        self._capturing = {}
        self._handles = itertools.count(100)
        self._thread = threading.local()

    @property
    def contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    def __getattr__(self, name):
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
        if stream == 0:  # where PyTorch on the CPU puts its work
            work()
        else:
            (capture[1] if capture and capture[0] == stream else self.get("stream", stream)).append(
                work
            )

    def _Init(self, flags):
        pass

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
            source = ctypes.string_at(source, size)
        self._copy(to, source, size, stream, to)

    def _MemcpyDtoHAsync(self, to, source, size, stream):
        self.calls["pageable copy"] += not self.holds("pinned", to, size)
        self._copy(to, source, size, stream, source)

    def _MemcpyDtoDAsync(self, to, source, size, stream):
        self._copy(to, source, size, stream, to, source)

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

    def _LaunchKernel(self, function, x, y, z, threads, one, another, shared, stream, table, extra):
        source = self.kernel_sources[self.get("module", function)]
        require((z, threads, one, another, extra) == (1, 32 * source["warps"], 1, 1, 0))
        count = len(source["pointers"])
        places = (ctypes.c_uint64 * (count + 2)).from_address(table)
        addresses = [ctypes.c_uint64.from_address(place).value for place in places]
        require(addresses[count:] == [0, 0] and not any(at % 16 for at in addresses))
        # The interpreter works on raw addresses, so a tensor of the first cell will do.
        tensors = [
            torch.frombuffer((ctypes.c_char * 8).from_address(address), dtype=POINTEES[kind])
            for address, kind in zip(addresses, source["pointers"], strict=False)
        ]
        kernel = getattr(decode, source["function"])
        self.enqueue(stream, lambda: kernel[x, y](*tensors, **source["sizes"]))
