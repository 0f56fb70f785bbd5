"""Chooses what an export is for: a backend, a GPU or the CPU, and a precision."""

import importlib.util
import math
import re
from dataclasses import dataclass

from streamtse.errors import BackendError, SettingError
from streamtse.runtime.backends.cuda.device import Device
from streamtse.runtime.backends.cuda.installs import VOLTA
from streamtse.runtime.backends.cuda.onnx_runner import has_cuda_provider
from streamtse.runtime.backends.cuda.tensorrt_library import TENSORRT_MODULES
from streamtse.runtime.manifest import check_max_streams

IN_PLACE_OPSET, OLD_OPSET = 24, 20
# The most streams in a batch. A GPU computes a batch's empty slots too, so a large number of
# streams is split into several batches.
GPU_SLOTS, CPU_SLOTS = 64, 8


@dataclass(frozen=True)
class Target:
    """The backend, device and precision of an export. `gpu` is an architecture such as "sm89"."""

    backend: str = "onnx"
    gpu: str | None = None
    precision: str = "int8"
    max_streams: int | None = None
    weight_only: bool = False  # whether a GPU's INT8 layers keep their inputs in FP16

    @property
    def slots(self) -> int:
        """The streams in a batch, when `max_streams` is split into the fewest equal batches."""
        streams = self.max_streams or 1
        return math.ceil(streams / math.ceil(streams / (GPU_SLOTS if self.gpu else CPU_SLOTS)))

    @property
    def opset(self) -> int:
        """The ONNX opset to export.

        It is 20 for Volta, whose last TensorRT (10.4) parses that, and for ONNX Runtime's CUDA
        provider, which covers that best. Otherwise it is 24, which can update a KV cache in place.
        """
        old = self.gpu == VOLTA or (self.gpu and self.backend == "onnx")
        return OLD_OPSET if old else IN_PLACE_OPSET

    def __str__(self) -> str:
        streams = f", {self.max_streams} streams" if self.max_streams else ""
        return f"{self.backend} for {self.gpu or 'the CPU'}, {self.precision}{streams}"


def parse_gpu(name: str) -> str:
    """Normalise an architecture such as "8.9" or "sm_89" to "sm89"."""
    if not (match := re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", name.lower())) or int(match[1]) < 7:
        raise SettingError(f"--gpu is {name!r}. Give an architecture from sm70 on, such as sm89.")
    return f"sm{match[1]}{match[2]}"


def local_device() -> Device | None:
    """Return this machine's first GPU, or None if it has no usable one."""
    try:
        return Device(0)
    except BackendError:
        return None


def choose_target(
    backend: str | None, gpu: str | None, precision: str | None, max_streams: int | None = None
) -> Target:
    """Fill in the options that are None, and refuse combinations that cannot work.

    The default is the local GPU, with the best backend that can use it.
    """
    from streamtse.export.availability import best_backend

    has_tensorrt = any(map(importlib.util.find_spec, TENSORRT_MODULES))
    if gpu is not None:
        gpu = None if gpu.lower() == "none" else parse_gpu(gpu)
    elif backend is None and (card := local_device()):
        backend = best_backend(card)
        if backend == "torch" and precision == "int8":
            backend = None
        # If TensorRT is there but cannot use the card, its error says what to install.
        gpu = card.architecture if backend or has_tensorrt else None
    elif backend == "onnx":
        gpu = card.architecture if has_cuda_provider() and (card := local_device()) else None
    elif backend or (has_tensorrt and not importlib.util.find_spec("onnxruntime")):
        try:
            gpu = Device(0).architecture
        except BackendError as error:
            raise BackendError(f"{error} To build ahead of time, add --gpu sm89.") from error
    if backend is None and gpu and (card := local_device()) and card.architecture == gpu:
        backend = best_backend(card)
    backend = backend or (
        "tensorrt" if gpu and (has_tensorrt or not has_cuda_provider()) else "onnx"
    )
    target = Target(
        backend, gpu, precision or ("fp16" if gpu else "int8"), check_max_streams(max_streams)
    )
    if gpu is None and (backend != "onnx" or target.precision == "fp16"):
        raise SettingError(f"Cannot export {target}. Name a GPU, as in --gpu sm89.")
    if gpu and target.precision == "int8" and (backend != "tensorrt" or gpu == VOLTA):
        raise SettingError("INT8 on a GPU needs TensorRT and sm75 or later. Use --precision fp16.")
    return target
