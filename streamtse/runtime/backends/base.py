"""What the chunk loop asks of a backend."""

from collections.abc import Sequence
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


class Backend(Protocol):
    """A loaded model, shared by any number of workspaces."""

    manifest: Manifest
    description: str  # the library and device that really run the graphs
    replays: bool  # whether a whole program runs as one recording, not graph by graph
    workers: int  # how many runs may be under way at once

    def workspace(self, graphs: list[str]) -> Workspace: ...


def on_the_cpu(threads: int) -> str:
    return f"on the CPU, {threads} thread{'s' * (threads > 1)}"


def corner(shape: Sequence[int], slot: int = 0) -> tuple[slice, ...]:
    return slice(slot, slot + 1), *map(slice, shape[1:])
