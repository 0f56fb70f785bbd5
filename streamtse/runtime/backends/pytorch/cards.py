"""Whether the installed PyTorch can use a card."""

import torch

from streamtse.errors import BackendError
from streamtse.runtime.backends.cuda.device import Device
from streamtse.runtime.backends.cuda.installs import VOLTA

# The builds for CUDA 12.6 are the last with kernels for Volta, and also suit drivers before 580.
OLD_BUILDS = "https://download.pytorch.org/whl/cu126"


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
        old = card.architecture == VOLTA or card.cuda[0] < 13
        raise BackendError(
            f"PyTorch {torch.__version__} cannot use {card.name}. Check the card's free memory, "
            f"or run: pip install --force-reinstall torch{f' --index-url {OLD_BUILDS}' * old}"
        )
    return torch.device("cuda", card.index) if card else torch.device("cpu")
