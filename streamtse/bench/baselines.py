"""Times the baselines: the bundle's model in PyTorch, with KV caches, on the same device."""

import copy

import torch

from streamtse.bench.timing import Method, Timing
from streamtse.calibration.plan import calibrate
from streamtse.chunking import Chunking, Offline
from streamtse.model.base import Model
from streamtse.model.families import steps_for
from streamtse.runtime.backends.cuda.device import Device
from streamtse.runtime.backends.pytorch.backend import TorchBackend
from streamtse.runtime.backends.pytorch.cards import torch_device
from streamtse.runtime.backends.pytorch.loading import backend_for, manifest_for
from streamtse.runtime.backends.registry import thread_count


def time_baselines(
    model: Model, chunking: Chunking | Offline, card: Device | None, method: Method
) -> dict[str, Timing]:
    """Time each PyTorch baseline that applies, and return the timings by name."""
    torch.set_num_threads(thread_count(method.threads))
    device = torch_device(card)
    eager = TorchBackend(steps_for(copy.deepcopy(model).to(device), chunking))
    timings = {"PyTorch eager": method.time(eager)}
    if method.all_baselines:
        timings["torch.compile"] = method.time(TorchBackend(eager.steps, compiled=True))
    if card and not eager.manifest.sizes:  # a CUDA graph needs fixed shapes
        plan = calibrate(model, chunking, "fp16", on_gpu=True)
        captured = backend_for(model, manifest_for(model, chunking, plan, 1), device)
        timings["PyTorch CUDA graphs"] = method.time(captured)
    return timings
