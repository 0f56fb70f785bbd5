"""A thread pool whose workers share the work of one kernel call.

Every worker runs the whole kernel, which is a sequence of phases. A phase is written as `while
claim_task(worker, count)`, and `task_index` says which of its tasks to do.

Tasks are numbered through all phases, and a worker claims the next one by taking a ticket from an
atomic counter. It starts a task only when all earlier phases have finished. So the result is the
same for any number of workers, and none has to wait for another to start.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from streamtse.kernels.cpu.primitives import Pointer, at, atomic, inner, view, yield_cpu
from streamtse.runtime.backends.base import Array
from streamtse.runtime.forking import ThreadPool

LINE = 16  # counters are this far apart, so that none shares a cache line
# Indices of the shared counters: tickets issued, tasks finished, and then each worker's state.
ISSUED, FINISHED, WORKERS = 0, LINE, 2 * LINE
SPINS_BEFORE_YIELD = 20_000
# A worker's state: its ticket, the number of tasks before its phase, and whether it is in a task.
TICKET, EARLIER_TASKS, BUSY = range(3)


class Worker(NamedTuple):
    """One thread's handle on a kernel call."""

    counters: Pointer  # shared by all workers
    state: Pointer  # its own TICKET, EARLIER_TASKS and BUSY
    threads: int


@inner
def join(counters: Array, index: int) -> Worker:
    """Enter a kernel call as worker number `index`, and take a first ticket."""
    shared = view(counters, np.int64)
    state = at(shared, WORKERS + index * LINE)
    state[TICKET] = atomic(at(shared, ISSUED), 1)
    return Worker(shared, state, (len(counters) - WORKERS) // LINE)


@inner
def wait(worker: Worker) -> None:
    """Spin until every task in the phases that this worker has passed is finished."""
    spins = 0
    while atomic(at(worker.counters, FINISHED), None) < worker.state[EARLIER_TASKS]:
        spins += 1
        if spins > SPINS_BEFORE_YIELD:  # the thread with that task may need this core
            yield_cpu()


@inner
def task_index(worker: Worker) -> int:
    """Return the index of the worker's task within the current phase."""
    return worker.state[TICKET] - worker.state[EARLIER_TASKS]


@inner
def claim_task(worker: Worker, count: int) -> bool:
    """Finish the worker's task, and return whether it has another of this phase's `count`.

    A kernel may touch shared memory only inside a task. Elsewhere, other workers may be in any
    phase, or the call may already have returned.
    """
    state = worker.state
    if state[BUSY]:
        atomic(at(worker.counters, FINISHED), 1)
        state[TICKET] = atomic(at(worker.counters, ISSUED), 1)
    state[BUSY] = task_index(worker) < count
    if state[BUSY]:
        wait(worker)
    else:
        state[EARLIER_TASKS] += count
    return state[BUSY] > 0


class KernelThreadPool:
    """Runs a kernel on `threads` threads, of which the caller's is one."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool = ThreadPool(max(threads - 1, 1), "streamtse-kernel")
        self._spare: list[Array] = []  # reused scratch, as new memory costs page faults

    def run(self, kernel: Callable[..., None], shared: int, private: int, *arguments: Any) -> None:
        """Run `kernel(counters, index, scratch, private_scratch, *arguments)` to completion.

        `shared` and `private` are the sizes, in floats, of the scratch that all workers share and
        of the scratch that each has to itself.
        """
        shared, private = (size + -size % LINE for size in (shared, private))
        scratch = self._scratch(shared + self.threads * private)
        counters = np.zeros(WORKERS + self.threads * LINE, np.int64)
        first, *others = (
            (counters, index, scratch, scratch[shared + index * private :], *arguments)
            for index in range(self.threads)
        )
        try:
            with suppress(RuntimeError):  # once Python is exiting, this thread does it all
                for call in others:
                    self._pool.submit(kernel, *call)
        finally:  # even after Ctrl-C, so that no worker is left writing to freed memory
            kernel(*first)
        self._spare.append(scratch)

    def _scratch(self, size: int) -> Array:
        with suppress(IndexError):
            if len(scratch := self._spare.pop()) >= size:
                return scratch
        return aligned(4 * size).view(np.float32)


def aligned(size: int) -> Array:
    """Return `size` zeroed bytes that start on a cache line."""
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]
