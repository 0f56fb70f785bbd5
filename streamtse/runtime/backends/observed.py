"""A backend seen one graph at a time, for timing stages and checking their results."""

from collections.abc import Callable, Sequence

from streamtse.runtime.backends.base import Backend, Workspace

# Must run the named graph in the workspace.
Observer = Callable[[str, Workspace], None]


class ObservedBackend:
    def __init__(self, backend: Backend, observer: Observer) -> None:
        self.manifest, self.description = backend.manifest, backend.description
        self._backend, self._observer = backend, observer

    def workspace(self, graphs: list[str]) -> Workspace:
        return _ObservedWorkspace(self._backend.workspace(graphs), self._observer)


class _ObservedWorkspace:
    def __init__(self, workspace: Workspace, observer: Observer) -> None:
        self.write, self.read = workspace.write, workspace.read
        self._workspace, self._observer = workspace, observer

    def run(self, graphs: Sequence[str]) -> None:
        for graph in graphs:
            self._observer(graph, self._workspace)
