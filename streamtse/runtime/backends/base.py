"""What the chunk loop asks of a backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray

from streamtse.runtime.manifest import Manifest

Array = NDArray[Any]
# The only buffers that cross to and from a device with each chunk.
CHUNK_INPUTS, CHUNK_OUTPUT = ("samples", "uniform", "active"), "output"


class Workspace(Protocol):
    """The buffers of one stream, or of a batch with a slot for each. All are zero at first."""

    def resize(self, **sizes: int) -> None:
        """Set sizes that vary. A buffer whose shape this changes is to be written afresh."""

    def clear(self, slot: int) -> None:
        """Set all of a slot to zero."""

    def write(self, name: str, values: Array, slot: int = 0) -> None:
        """Set a slot of a buffer, or the leading corner of one that is still zero."""

    def run(self, graphs: Sequence[str], slots: range = range(1)) -> None:
        """Run graphs in order, applying each one's state updates. Other slots may run too."""

    def read(self, name: str, slot: int = 0) -> Array:
        """Return a copy of a buffer's slot, with its slot axis."""


def keeper(workspace: Workspace) -> Callable[[str], Any]:
    """Return what copies a buffer's first slot, for `write` to put in another workspace.

    That is `read`, unless the workspace has a `keep` method, whose copy stays on its device.
    """
    return getattr(workspace, "keep", workspace.read)


@dataclass(frozen=True)
class Capabilities:
    """What a backend can do. The runtime decides by these, never by which backend it has."""

    # Whether a run computes every slot of its workspace. If not, it computes only the range that
    # it is given, and other threads may use the other slots meanwhile.
    runs_all_slots: bool = False
    # Whether it captures a whole program once and replays it, as with a CUDA graph.
    graph_capture: bool = False
    # Whether it can run graphs that have dynamic axes, which LauraTSE and GenTSE need.
    dynamic_shapes: bool = True
    # How many runs may be under way at once.
    workers: int = 1


class Backend(Protocol):
    """A loaded model, shared by any number of workspaces. To write one, subclass `BackendBase`."""

    manifest: Manifest
    description: str  # the library and device that really run the graphs

    @property
    def replays(self) -> bool:
        """Whether a whole program runs as one captured graph, and not graph by graph."""

    @property
    def workers(self) -> int:
        """How many runs may be under way at once."""

    def workspace(self, graphs: list[str]) -> Workspace:
        """Return a workspace that has the buffers that these graphs need."""


class BackendBase:
    """The base of a backend that declares its `capabilities`."""

    # Those of its registry entry, adjusted to the bundle and the machine that it was loaded on.
    capabilities: Capabilities

    @property
    def replays(self) -> bool:
        """Whether a whole program runs as one captured graph, and not graph by graph."""
        return self.capabilities.graph_capture

    @property
    def workers(self) -> int:
        """How many runs may be under way at once."""
        return self.capabilities.workers


def capabilities_of(backend: Backend) -> Capabilities:
    """Return what a loaded backend can do, with the defaults for what it does not declare."""
    if isinstance(backend, BackendBase):
        return backend.capabilities
    return Capabilities(graph_capture=backend.replays, workers=backend.workers)


@dataclass(frozen=True)
class BackendEntry:
    """Describes a backend to the registry. Making one must import none of its libraries."""

    name: str  # what users give as `device`
    capabilities: Capabilities
    # Loads a bundle, given its folder, its manifest, the device's index and a number of threads.
    load: Callable[[Path, Manifest, int, int], Backend]
    # Says whether a bundle was exported for this backend, in which case `auto` chooses it.
    is_target_of: Callable[[Manifest], bool] = lambda manifest: False
    indexed: bool = False  # whether `name:N` chooses one of several devices
    reads_built_files: bool = False  # whether it needs the engines and cubins to be intact


def on_the_cpu(threads: int) -> str:
    """Return the part of a backend's description that gives its threads."""
    return f"on the CPU, {threads} thread{'s' * (threads > 1)}"


def corner(shape: Sequence[int], slot: int = 0) -> tuple[slice, ...]:
    """Return the index of a slot's leading corner, for values of `shape` [1, ...]."""
    return slice(slot, slot + 1), *map(slice, shape[1:])
