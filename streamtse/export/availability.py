"""Finds out which backends can use the local card, and what each of the others lacks."""

import importlib.util
from collections.abc import Callable

from streamtse.errors import BackendError
from streamtse.export.target import Target
from streamtse.export.tensorrt.engine_builder import choose_library
from streamtse.extras import install_command
from streamtse.runtime.backends.cuda.device import Device
from streamtse.runtime.backends.cuda.onnx_runner import require_cuda_provider


def _require_tensorrt(card: Device) -> object:
    return choose_library(card.architecture, Target("tensorrt", card.architecture).opset)


def _require_torch(card: Device) -> object:
    if not importlib.util.find_spec("torch"):
        raise BackendError(f"PyTorch is not installed. Run: {install_command('torch')}")
    try:
        from streamtse.runtime.backends.pytorch.cards import torch_device
    except (ImportError, OSError) as error:  # as when another package has replaced its cuDNN
        raise BackendError(
            f"PyTorch cannot be imported ({error}). Run: pip install --force-reinstall torch"
        ) from error
    return torch_device(card)


# In order of preference. Each raises an error that says how to mend what is missing.
REQUIREMENTS: dict[str, Callable[[Device], object]] = {
    "tensorrt": _require_tensorrt,
    "onnx": require_cuda_provider,
    "torch": _require_torch,
}


def problem_with(backend: str, card: Device) -> str | None:
    """Return why a backend cannot use this card, with the cure, or None if it can."""
    try:
        REQUIREMENTS[backend](card)
    except BackendError as error:
        return str(error)
    return None


def best_backend(card: Device) -> str | None:
    """Return the first backend that can use this card, if any can."""
    return next((name for name in REQUIREMENTS if not problem_with(name, card)), None)
