"""The PyTorch backend, for cards with no TensorRT. No other backend imports torch."""

import importlib.util
from pathlib import Path

from streamtse.errors import BackendError
from streamtse.extras import install_command
from streamtse.runtime.backends.base import Backend
from streamtse.runtime.manifest import Manifest


def load_torch_bundle(folder: Path, manifest: Manifest, index: int | None) -> Backend:
    """Load a bundle from `--backend torch` on the GPU `index`, or on the CPU if that is None."""
    if not importlib.util.find_spec("torch"):
        raise BackendError(f"{folder} runs on PyTorch. Run: {install_command('torch')}")
    from streamtse.runtime.backends.pytorch.loading import load

    return load(folder, manifest, index)
