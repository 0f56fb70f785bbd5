"""Shares one loaded model among streams: who may open, who runs next, and who runs together.

There is no thread of its own. A caller whose turn has come runs the ready chunks of its whole
batch, and then wakes the others.
"""

import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from streamtse.errors import CapacityError
from streamtse.runtime.backends.base import Backend, Workspace, capabilities_of
from streamtse.runtime.forking import repair_after_fork


@dataclass(eq=False)
class Slot:
    """One stream's place in a workspace. Dropping it gives the place back."""

    workspace: Workspace
    index: int


@dataclass(eq=False)
class Turn:
    """One caller's request to run the model."""

    slot: Slot | None = None  # None for work that cannot be batched
    program: str = ""
    job: Any = None  # what the batch's leader needs, to run this turn for its owner
    batch: list["Turn"] = field(default_factory=list)  # set on the leader, in order of slot
    woken: threading.Event = field(default_factory=threading.Event)


class Scheduler:
    """Hands out slots and turns, and gathers the chunks that are waiting into batches."""

    def __init__(self, backend: Backend, max_streams: int) -> None:
        self.max_streams, self._backend = max_streams, backend
        self._capabilities = capabilities_of(backend)
        self._lock, self._opening = threading.Lock(), threading.Lock()
        self._waiting: list[Turn] = []
        self._leaders: list[Turn] = []
        # Finalisers add to this at any moment, even under our locks, so it needs none.
        self._free = set(range(max_streams))
        self._workspaces: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        repair_after_fork(self)

    def _after_fork(self) -> None:
        # The threads that held these locks and turns do not exist in the child.
        self._lock, self._opening = threading.Lock(), threading.Lock()
        self._waiting, self._leaders = [], []

    @property
    def open_streams(self) -> int:
        """The number of slots in use."""
        return self.max_streams - len(self._free)

    def check_room(self) -> None:
        """Raise `CapacityError` if no slot is free."""
        if not self._free:
            raise CapacityError(
                f"All {self.max_streams} streams are in use. Close one, or raise max_streams."
            )

    def take_slot(self) -> Slot:
        """The lowest one, so that streams stay in few workspaces, side by side."""
        manifest = self._backend.manifest
        with self._opening:
            self.check_room()
            group, index = divmod(ticket := min(self._free.copy()), manifest.slots)
            workspace = self._workspaces.get(group)
            if workspace is None:
                workspace = self._workspaces[group] = self._backend.workspace(
                    manifest.stream_graphs
                )
            self._free.remove(ticket)
        weakref.finalize(slot := Slot(workspace, index), self._free.add, ticket).atexit = False
        return slot

    @contextmanager
    def turn(self, turn: Turn | None = None) -> Iterator[list[Turn]]:
        """Wait, and yield the turns to run. There are none if another thread has run this one."""
        turn = turn or Turn()
        try:
            with self._lock:
                self._waiting.append(turn)
                self._dispatch()
            turn.woken.wait()
            yield turn.batch
        finally:
            with self._lock:
                for queue in (self._waiting, self._leaders):
                    if turn in queue:
                        queue.remove(turn)
                self._dispatch()
            while turn.batch:  # emptied, as it refers to its own leader
                turn.batch.pop().woken.set()

    def _dispatch(self) -> None:
        while idle := self._capabilities.workers - len(self._leaders):
            busy = []
            if self._capabilities.runs_all_slots:  # a run then has its workspace to itself
                busy = [x.slot.workspace for x in self._leaders if x.slot]
            ready = (x for x in self._waiting if not (x.slot and x.slot.workspace in busy))
            if (leader := next(ready, None)) is None:
                return
            leader.batch = self._batch(leader, math.ceil(len(self._waiting) / idle))
            self._waiting = [x for x in self._waiting if x not in leader.batch]
            self._leaders.append(leader)
            leader.woken.set()

    def _batch(self, leader: Turn, fair_share: int) -> list[Turn]:
        """Choose the turns that run with `leader`: all in its workspace, or an adjacent range."""
        if leader.slot is None:
            return [leader]
        mates = {
            x.slot.index: x
            for x in self._waiting
            if x.slot and x.slot.workspace is leader.slot.workspace and x.program == leader.program
        }
        if self._capabilities.runs_all_slots:
            return [mates[index] for index in sorted(mates)]
        first = last = leader.slot.index
        while last - first + 1 < fair_share and {first - 1, last + 1} & mates.keys():
            first, last = (first - 1, last) if first - 1 in mates else (first, last + 1)
        return [mates[index] for index in range(first, last + 1)]
