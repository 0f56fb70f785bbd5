"""Repairs objects in a forked child, which inherits its parent's locks but none of its threads."""

import os
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, Protocol
from weakref import WeakSet


class ForkAware(Protocol):
    """An object that repairs itself in a forked child."""

    def _after_fork(self) -> None:
        """Replace whatever depends on the parent's threads. No other thread is running yet."""


_registered: WeakSet[ForkAware] = WeakSet()


def repair_after_fork(owner: ForkAware) -> None:
    """Have every forked child call `owner._after_fork()`, without keeping `owner` alive."""
    _registered.add(owner)


def _repair_all() -> None:
    for owner in list(_registered):
        owner._after_fork()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_repair_all)


class ThreadPool(Executor):
    """A `ThreadPoolExecutor` that starts new threads in a forked child.

    The standard one counts its parent's idle threads, and queues work for them for ever.
    """

    def __init__(self, threads: int, name: str) -> None:
        self._threads, self._name = threads, name
        self._pool = ThreadPoolExecutor(threads, name)
        repair_after_fork(self)

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Run a function on one of this process's own threads."""
        return self._pool.submit(function, *args, **kwargs)

    def _after_fork(self) -> None:
        self._pool = ThreadPoolExecutor(self._threads, self._name)
