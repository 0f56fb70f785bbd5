"""The chunk loop: the one place that drives a backend's graphs."""

import numpy as np

from streamtse.chunking import frames_covering
from streamtse.runtime.backends.base import Array, Backend
from streamtse.runtime.samples import Samples, finite


def pad_reference(reference: Samples, length: int) -> tuple[Samples, int]:
    """Fit a reference to `length`, padded on the left. Also return its count of real frames."""
    reference = reference[-length:]
    return np.pad(reference, (length - len(reference), 0)), frames_covering(len(reference))


def starting_state(backend: Backend, reference: Samples) -> dict[str, Array]:
    """Run enrolment: the state that every stream of this voice starts from."""
    manifest = backend.manifest
    padded, frames = pad_reference(reference, manifest.tensors["reference"].shape[1])
    workspace = backend.workspace(manifest.programs["enroll"])
    workspace.write("reference", padded[None])
    workspace.write("reference_frames", np.array([frames]))
    workspace.run(manifest.programs["enroll"])
    return {state: workspace.read(output) for output, state in manifest.starts.items()}


class ChunkLoop:
    """One stream's state at the model's rate. Whole chunks go in."""

    def __init__(self, backend: Backend, start: dict[str, Array], seed: int, top_k: int) -> None:
        self._manifest = manifest = backend.manifest
        self._workspace = backend.workspace(manifest.stream_graphs)
        for name, values in (start | {"active": np.array([1]), "top_k": np.array([top_k])}).items():
            self._workspace.write(name, values)
        self._random = np.random.default_rng(seed)
        self._first = True

    def process(self, chunk: Samples) -> Samples:
        """Return the samples that are now final. They lag the input by `delay_samples`."""
        manifest, workspace = self._manifest, self._workspace
        first, self._first = self._first, False
        workspace.write("samples", chunk[None])
        workspace.write(
            "uniform", self._random.random(manifest.tensors["uniform"].shape, np.float32)
        )
        workspace.run(manifest.programs["first" if first else "next"])
        return finite(workspace.read("output")[0])[manifest.delay_samples * first :]
