"""Times the baselines: the bundle's model in PyTorch, with KV caches, on the same device."""

import copy

import torch

from streamtse.bench.timing import Method, Timing
from streamtse.bench.torch_backend import TorchBackend
from streamtse.chunking import Chunking, Offline
from streamtse.errors import BackendError
from streamtse.model.base import Model
from streamtse.model.families import steps_for
from streamtse.runtime.backends.cuda.device import Device
from streamtse.runtime.backends.registry import thread_count


def torch_runs_on(card: Device) -> bool:
    """Return whether PyTorch can compute on this GPU.

    A CUDA build may detect a GPU that it has no kernels for, such as a V100.
    """
    try:
        return bool(torch.ones(1, device=f"cuda:{card.index}").add(1))
    except (AssertionError, RuntimeError):  # A CPU build raises AssertionError.
        return False


def torch_device(card: Device | None) -> torch.device:
    """Return PyTorch's device for a GPU, or the CPU for None. Raise if it cannot use the GPU."""
    if card and not torch_runs_on(card):
        raise BackendError(
            f"PyTorch {torch.__version__} cannot use {card.name}. Install a CUDA build that "
            "supports it, or add --no-baseline."
        )
    return torch.device("cuda", card.index) if card else torch.device("cpu")


def with_kernels(model: Model, chunking: Chunking | Offline, card: Device) -> TorchBackend:
    """Return an FP16 PyTorch backend that runs its decode steps with our Triton kernels."""
    return TorchBackend.tuned(model, chunking, torch_device(card), kernels=True)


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
        with torch.cuda.device(device):
            captured = TorchBackend.tuned(model, chunking, device, kernels=False)
            timings["PyTorch CUDA graphs"] = method.time(captured)
    return timings
