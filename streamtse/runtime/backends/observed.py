"""A backend seen one graph at a time, for timing stages and checking their results."""

from collections.abc import Callable, Sequence
from functools import partial

from streamtse.runtime.backends.base import Backend, BackendBase, Workspace, capabilities_of, keeper

# Is given a graph's name, the workspace and what runs that graph. It must call the last.
Observer = Callable[[str, Workspace, Callable[[], None]], None]


class ObservedBackend(BackendBase):
    """Wraps a backend, so that an observer sees each graph run. With none, programs run whole."""

    def __init__(self, backend: Backend, observer: Observer | None = None) -> None:
        self.manifest, self.description = backend.manifest, backend.description
        self.capabilities = capabilities_of(backend)
        self.observer, self._backend = observer, backend

    def workspace(self, graphs: list[str]) -> Workspace:
        """Return a workspace that hands each run of a graph to the observer."""
        return _ObservedWorkspace(self._backend.workspace(graphs), self)


class _ObservedWorkspace:
    def __init__(self, workspace: Workspace, owner: ObservedBackend) -> None:
        self.resize, self.write, self.read = workspace.resize, workspace.write, workspace.read
        self.clear, self._workspace, self._owner = workspace.clear, workspace, owner
        self.keep = keeper(workspace)

    def run(self, graphs: Sequence[str], slots: range = range(1)) -> None:
        if self._owner.observer is None:
            self._workspace.run(graphs, slots)
            return
        for graph in graphs:
            self._owner.observer(
                graph, self._workspace, partial(self._workspace.run, [graph], slots)
            )
