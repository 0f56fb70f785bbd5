"""The two TensorRT packages, whose Python interfaces are nearly the same."""

import importlib
from functools import cache
from typing import Any

from streamtse.errors import BackendError
from streamtse.extras import install_command

STANDARD, RTX = TENSORRT_MODULES = ("tensorrt", "tensorrt_rtx")
EXTRAS = {STANDARD: "tensorrt", RTX: "gpu"}


def import_tensorrt(module: str) -> Any:
    """Import one of the TensorRT packages, or raise an error that says how to install it."""
    try:
        if module not in TENSORRT_MODULES:  # the name comes from a bundle
            raise ImportError(module)
        return importlib.import_module(module)
    except ImportError as error:
        raise BackendError(
            f"This needs {module} ({error}). Run `{install_command(EXTRAS.get(module, 'gpu'))}`."
        ) from error


@cache
def logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, for the life of the process."""
    return trt.Logger(trt.Logger.ERROR)
