"""Threads that share one kernel's work.

Each runs the whole kernel, which is a row of phases, and does the tasks whose tickets it draws.
So any number of threads, arriving at any time, give the same result.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from streamtse.kernels.cpu.primitives import Pointer, at, atomic, give_way, inner, view
from streamtse.runtime.backends.base import Array
from streamtse.runtime.forking import ThreadPool

LINE = 16  # counters are this far apart, so that none shares a cache line
DRAWN, FINISHED, MEMBERS = 0, LINE, 2 * LINE
PATIENT_SPINS = 20_000
TICKET, EARLIER, BUSY = range(3)


class Member(NamedTuple):
    counters: Pointer
    own: Pointer  # its ticket, the tasks of all earlier phases, and whether it is at work
    threads: int


@inner
def join(counters: Array, index: int) -> Member:
    shared = view(counters, np.int64)
    own = at(shared, MEMBERS + index * LINE)
    own[TICKET] = atomic(at(shared, DRAWN), 1)
    return Member(shared, own, (len(counters) - MEMBERS) // LINE)


@inner
def wait(me: Member) -> None:
    """Until the phases that this thread has passed are done."""
    spins = 0
    while atomic(at(me.counters, FINISHED), None) < me.own[EARLIER]:
        spins += 1
        if spins > PATIENT_SPINS:  # whoever has the task may be waiting for this core
            give_way()


@inner
def task_of(me: Member) -> int:
    return me.own[TICKET] - me.own[EARLIER]


@inner
def takes_task(me: Member, count: int) -> bool:
    """Whether it has one more of this phase's `count`. Shared memory is safe only in a task."""
    own = me.own
    if own[BUSY]:
        atomic(at(me.counters, FINISHED), 1)
        own[TICKET] = atomic(at(me.counters, DRAWN), 1)
    own[BUSY] = task_of(me) < count
    if own[BUSY]:
        wait(me)
    else:
        own[EARLIER] += count
    return own[BUSY] > 0


class Team:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool = ThreadPool(max(threads - 1, 1), "streamtse-kernel")
        self._spare: list[Array] = []  # fresh memory would cost a fault for each page

    def run(self, kernel: Callable[..., None], shared: int, own: int, *arguments: Any) -> None:
        """Call kernel(counters, index, scratch, own scratch, *arguments). Sizes are in floats."""
        shared, own = (size + -size % LINE for size in (shared, own))
        scratch = self._scratch(shared + self.threads * own)
        counters = np.zeros(MEMBERS + self.threads * LINE, np.int64)
        first, *others = (
            (counters, index, scratch, scratch[shared + index * own :], *arguments)
            for index in range(self.threads)
        )
        try:
            with suppress(RuntimeError):  # once Python is exiting, this thread does it all
                for call in others:
                    self._pool.submit(kernel, *call)
        finally:  # even after Ctrl-C, as helpers must not go on in memory that is then freed
            kernel(*first)
        self._spare.append(scratch)

    def _scratch(self, size: int) -> Array:
        with suppress(IndexError):
            if len(scratch := self._spare.pop()) >= size:
                return scratch
        return aligned(4 * size).view(np.float32)


def aligned(size: int) -> Array:
    """Zeroed bytes that start on a cache line."""
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]
