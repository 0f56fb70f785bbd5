"""The chunk loop: the one place that drives a streaming model's graphs."""

from dataclasses import dataclass

import numpy as np

from streamtse.chunking import frames_covering
from streamtse.runtime.audio.samples import Samples
from streamtse.runtime.backends.base import Array, Backend, keeper
from streamtse.runtime.scheduler import Scheduler, Turn

ON, OFF = np.ones(1, np.int64), np.zeros(1, np.int64)


def pad_reference(reference: Samples, length: int) -> tuple[Samples, int]:
    """Pad a reference on the left to `length`. Also return its count of real frames."""
    return np.pad(reference, (length - len(reference), 0)), frames_covering(len(reference))


def starting_state(backend: Backend, reference: Samples) -> dict[str, Array]:
    """Run enrolment: the state that every stream of this voice starts from."""
    manifest = backend.manifest
    padded, frames = pad_reference(reference, manifest.reference_samples)
    workspace = backend.workspace(manifest.programs["enroll"])
    workspace.write("reference", padded[None])
    workspace.write("reference_frames", np.array([frames]))
    workspace.run(manifest.programs["enroll"])
    return {state: keeper(workspace)(output) for output, state in manifest.starts.items()}


@dataclass
class _Job:
    slot: int
    inputs: dict[str, Array]
    output: Samples | None = None  # stays None if the thread that ran its batch failed


class ChunkLoop:
    """Runs one stream's chunks through the bundle's programs, in a slot of its own."""

    def __init__(self, backend: Backend, scheduler: Scheduler, seed: int, top_k: int) -> None:
        self._manifest, self._scheduler = backend.manifest, scheduler
        self._uniform_shape = (1, *self._manifest.tensors["uniform"].shape[1:])
        self._top_k = top_k
        self._slot = scheduler.take_slot()
        self._random = np.random.default_rng(seed)

    def set_voice(self, start: dict[str, Array]) -> None:
        """Take the state that the next first chunk starts from."""
        self._start = start | {"top_k": np.array([self._top_k])}

    def process(self, chunk: Samples, first: bool) -> Samples | None:
        """Return the samples that are now final. They lag the input by `delay_samples`."""
        uniform = self._random.random(self._uniform_shape, np.float32)
        inputs: dict[str, Array] = {"samples": chunk[None], "uniform": uniform, "active": ON}
        job = _Job(self._slot.index, inputs | (self._start if first else {}))
        program = "first" if first else "next"
        with self._scheduler.turn(Turn(self._slot, program, job)) as batch:
            if batch:
                self._run([turn.job for turn in batch], program)
        return job.output

    def _run(self, jobs: list[_Job], program: str) -> None:
        workspace = self._slot.workspace
        try:
            for job in jobs:
                if program == "first":
                    workspace.clear(job.slot)
                for name, values in job.inputs.items():
                    workspace.write(name, values, job.slot)
            workspace.run(self._manifest.programs[program], range(jobs[0].slot, jobs[-1].slot + 1))
            for job in jobs:
                job.output = workspace.read("output", job.slot)[0]
        finally:
            for job in jobs:
                workspace.write("active", OFF, job.slot)
