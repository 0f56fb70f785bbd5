"""A backend that runs a model's steps in PyTorch. It is the baseline for the benchmarks."""

import dataclasses
import math
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch

from streamtse.calibration.plan import calibrate
from streamtse.chunking import Chunking, Offline
from streamtse.errors import SettingError
from streamtse.export.lowering.lower import narrowed_for_gpu
from streamtse.export.onnx.interface import START, describe
from streamtse.kernels.triton import selm_step
from streamtse.kernels.triton.compiler import compile_kernels
from streamtse.model.base import Model
from streamtse.model.families import steps_for
from streamtse.model.steps import Steps
from streamtse.runtime.backends.base import Array, corner, on_the_cpu
from streamtse.runtime.backends.cuda.device import Device, Resources
from streamtse.runtime.backends.cuda.kernel_runner import KernelRunner


class TorchBackend:
    """Runs `steps` on the device that they are on, under the runtime's own chunk loop.

    The default is eager mode. `replays` captures each chunk as one CUDA graph, and `compiled`
    passes the steps through `torch.compile`.
    """

    workers = 1

    def __init__(
        self, steps: Steps, precision: str = "fp32", replays: bool = False, compiled: bool = False
    ) -> None:
        self.steps, self.replays, self.device = steps, replays, steps.model.device
        self.kernels: tuple[KernelRunner, Device] | None = None
        self.manifest = dataclasses.replace(describe(steps)[0], precision=precision)
        self.graphs = {name: getattr(steps, name) for name in self.manifest.graphs}
        if compiled:  # Enrolment is left eager: compiling it would double the wait.
            for name in self.manifest.stream_graphs:
                self.graphs[name] = torch.compile(self.graphs[name], options={"freezing": True})
        where = on_the_cpu(torch.get_num_threads())
        if self.device.type == "cuda":
            where = f"on {torch.cuda.get_device_name(self.device)}"
        mode = "CUDA graph replay" if replays else "compiled" if compiled else "eager"
        self.description = f"PyTorch {torch.__version__} {mode}, {precision.upper()}, {where}"

    @classmethod
    def tuned(
        cls, model: Model, chunking: Chunking | Offline, device: torch.device, kernels: bool
    ) -> Self:
        """Return the fastest backend that needs no TensorRT.

        It uses the engines' mixed FP16 precision, CUDA graphs if it is on a GPU, and our Triton
        decode kernels if `kernels` is set.
        """
        plan = calibrate(model, chunking, "fp16", on_gpu=True)
        steps = steps_for(narrowed_for_gpu(model, plan), chunking).to(device)
        backend = cls(steps, "fp16", replays=device.type == "cuda" and not steps.sizes)
        if kernels:
            if not selm_step.supports(model, plan.formats):
                raise SettingError(
                    "The decode kernels need StarTSE, with an FP16 SELM and no convolutions."
                )
            backend._load_kernels(model, chunking)
        return backend

    def _load_kernels(self, model: Any, chunking: Any) -> None:
        card = Device(self.device.index or 0)
        shared = _resources(self, card)
        with tempfile.TemporaryDirectory() as name, shared.current():
            folder = Path(name)
            step = selm_step.write_selm_step(model, chunking, folder)
            step = compile_kernels(step, card.architecture, folder)
            self.kernels = KernelRunner(folder, step, shared), card
        self.description += ", with decode kernels"

    def workspace(self, graphs: list[str]) -> "TorchWorkspace":
        """Allocate the buffers that these graphs read and write."""
        return TorchWorkspace(self, graphs)


def _resources(owner: object, card: Device) -> Resources:
    resources = Resources(card)
    weakref.finalize(owner, resources.close).atexit = False
    return resources


class TorchWorkspace:
    """Holds one stream's buffers as PyTorch tensors, and runs graphs on them."""

    @torch.inference_mode()
    def __init__(self, backend: TorchBackend, graphs: list[str]) -> None:
        self._backend, programs = backend, backend.manifest.programs
        self._enrolling = graphs == ["enroll"]
        self._specs, self._sizes = backend.manifest.buffers(graphs), backend.manifest.sizes_at(0)
        self._storage = {
            name: torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype), device=backend.device)
            for name, spec in self._specs.items()
        }
        self.resize()
        self._kernels = None
        if backend.kernels and not self._enrolling:
            runner, card = backend.kernels
            addresses = {name: x.data_ptr() for name, x in self._tensors.items()}
            resources = _resources(self, card)
            with resources.current():
                self._kernels = runner.bind(addresses, resources), resources
        self._replays = {}
        if backend.replays and not self._enrolling:
            for program in {tuple(programs["first"]), tuple(programs["next"])}:
                self._launch(program)  # Warm up: libraries' lazy set-up cannot be captured.
                self._replays[program] = graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph):
                    self._launch(program)

    def resize(self, **sizes: int) -> None:
        """Set the lengths of dynamic axes. The tensors remain views of the same storage."""
        self._sizes |= sizes
        shapes = {name: spec.shape_at(self._sizes) for name, spec in self._specs.items()}
        self._tensors = {
            name: self._storage[name].view(-1)[: math.prod(shape)].view(shape)
            for name, shape in shapes.items()
        }

    @torch.inference_mode()
    def clear(self, slot: int) -> None:
        """Zero a slot's row in every buffer."""
        for tensor in self._tensors.values():
            tensor[slot] = 0

    @torch.inference_mode()
    def write(self, name: str, values: Array, slot: int = 0) -> None:
        """Copy `values` into the start of a slot's row in the named buffer."""
        self._tensors[name][corner(values.shape, slot)].copy_(torch.tensor(values))

    @torch.inference_mode()
    def run(self, graphs: Sequence[str], slots: range = range(1)) -> None:
        """Run the graphs in order, and wait until they have finished."""
        if replay := self._replays.get(tuple(graphs)):
            replay.replay()
        else:
            self._launch(graphs)
        if self._backend.device.type == "cuda":
            torch.cuda.synchronize(self._backend.device)

    def read(self, name: str, slot: int = 0) -> Array:
        """Return a copy of a slot's row in the named buffer."""
        return self._tensors[name][slot : slot + 1].cpu().numpy().copy()

    def _launch(self, graphs: Sequence[str]) -> None:
        for graph in graphs:
            if self._kernels and graph == "selm_step":
                bound, resources = self._kernels
                on_gpu = self._backend.device.type == "cuda"
                with resources.current():
                    bound.launch(torch.cuda.current_stream().cuda_stream if on_gpu else 0)
                continue
            for name, value in self._backend.graphs[graph](self._tensors).items():
                buffer = self._tensors[name + START if self._enrolling else name]
                if value is not buffer:  # KV caches are updated in place.
                    buffer.copy_(value)
