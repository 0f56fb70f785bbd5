"""What the chunk loop asks of a backend."""

from collections.abc import Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from streamtse.runtime.manifest import Manifest

Array = NDArray[Any]
# The only buffers that cross to and from a device with each chunk.
CHUNK_INPUTS, CHUNK_OUTPUT = ("samples", "uniform"), "output"


class Workspace(Protocol):
    """One stream's buffers, all zero at first. Used by one thread at a time."""

    def resize(self, **sizes: int) -> None:
        """Set sizes that vary. A buffer whose shape this changes is to be written afresh."""

    def write(self, name: str, values: Array) -> None:
        """Set a buffer, or the leading corner of one that is still zero."""

    def run(self, graphs: Sequence[str]) -> None:
        """Run graphs in order, applying each one's state updates."""

    def read(self, name: str) -> Array:
        """Return a copy of a buffer."""


class Backend(Protocol):
    """A loaded model, shared by any number of workspaces."""

    manifest: Manifest
    description: str  # the library and device that really run the graphs
    replays: bool  # whether a whole program runs as one recording, not graph by graph

    def workspace(self, graphs: list[str]) -> Workspace: ...


def on_the_cpu(threads: int) -> str:
    return f"on the CPU, {threads} thread{'s' * (threads > 1)}"


def corner(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(size) for size in shape)
