"""Reuses workspaces, which are slow to warm up on a GPU."""

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from streamtse.runtime.backends.base import Workspace, keeper

MAX_IDLE_WORKSPACES = 4


class WorkspacePool:
    """Lends out workspaces. Each must have `reset`, which zeroes it."""

    def __init__(self) -> None:
        # One for each kind of workspace. An enrolment holds a turn on the card, so it must not wait
        # for the seconds that a new batch takes to warm up.
        self._locks: dict[frozenset[str], threading.Lock] = {}
        self._idle: dict[frozenset[str], deque[Any]] = defaultdict(deque)

    def add(self, graphs: list[str], workspace: Any) -> None:
        """Hold a workspace that is ready for these graphs."""
        self._idle[frozenset(graphs)].append(workspace)

    def lend(
        self,
        owner: object,
        graphs: list[str],
        create: Callable[[list[str]], Any],
        close: Callable[[Any], None] = lambda workspace: None,
    ) -> Workspace:
        """Return a zeroed workspace, which keeps `owner` alive and comes back when dropped."""
        kind = frozenset(graphs)
        with self._locks.setdefault(kind, threading.Lock()):
            idle = self._idle[kind]
            while len(idle) > MAX_IDLE_WORKSPACES:
                close(idle.popleft())
            workspace = idle.pop() if idle else create(graphs)
        workspace.reset()
        return _Lease(owner, workspace, idle.append)


class _Lease:
    """Hands its workspace back when dropped. That makes no CUDA call, so it is safe anywhere."""

    def __init__(self, owner: object, workspace: Any, give_back: Callable[[Any], None]) -> None:
        self._owner = owner  # a stream may outlive its extractor
        self.resize, self.clear, self.keep = workspace.resize, workspace.clear, keeper(workspace)
        self.write, self.run, self.read = workspace.write, workspace.run, workspace.read
        weakref.finalize(self, give_back, workspace)
