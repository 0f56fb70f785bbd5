"""Running a function in a fresh process, for its memory or in case it crashes."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from streamtse.errors import BackendError

Result = TypeVar("Result")


def isolated(job: str, function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except BrokenProcessPool as error:
            raise BackendError(
                f"The process for {job} died. Check for free memory, and try other versions of "
                "the libraries that it uses."
            ) from error
