"""A backend seen one graph at a time, for timing stages and checking their results."""

from collections.abc import Callable, Sequence

from streamtse.runtime.backends.base import Backend, Workspace

# Must run the named graph in the workspace.
Observer = Callable[[str, Workspace], None]


class ObservedBackend:
    """While `observer` is None, programs run whole, as they do for users."""

    def __init__(self, backend: Backend, observer: Observer | None = None) -> None:
        self.manifest, self.description = backend.manifest, backend.description
        self.replays = backend.replays
        self.observer, self._backend = observer, backend

    def workspace(self, graphs: list[str]) -> Workspace:
        return _ObservedWorkspace(self._backend.workspace(graphs), self)


class _ObservedWorkspace:
    def __init__(self, workspace: Workspace, owner: ObservedBackend) -> None:
        self.resize, self.write, self.read = workspace.resize, workspace.write, workspace.read
        self._workspace, self._owner = workspace, owner

    def run(self, graphs: Sequence[str]) -> None:
        if self._owner.observer is None:
            self._workspace.run(graphs)
            return
        for graph in graphs:
            self._owner.observer(graph, self._workspace)
