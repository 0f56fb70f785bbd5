"""The two TensorRT packages, whose Python interfaces are nearly the same."""

import importlib
from functools import cache
from typing import Any

from streamtse.errors import BackendError
from streamtse.extras import install_command
from streamtse.runtime.backends.cuda.device import Device
from streamtse.runtime.backends.cuda.installs import cuda_of, install_for, require_driver

STANDARD, RTX = TENSORRT_MODULES = ("tensorrt", "tensorrt_rtx")


def import_tensorrt(module: str, card: Device | None = None) -> Any:
    """Import one of the TensorRT packages, or raise an error that says how to install it.

    Given the `card` that it is to run on, the package must also suit that card's driver.
    """
    try:
        if module not in TENSORRT_MODULES:  # the name comes from a bundle
            raise ImportError(module)
        trt = importlib.import_module(module)
    except ImportError as error:
        cure = install_for(card) if card else install_command("gpu" if module == RTX else STANDARD)
        raise BackendError(f"This needs {module} ({error}). Run `{cure}`.") from error
    if card:
        require_driver(card, module, cuda_of(module))
    return trt


@cache
def logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, for the life of the process."""
    return trt.Logger(trt.Logger.ERROR)
