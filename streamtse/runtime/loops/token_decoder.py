"""Generates a passage's tokens, for the families that read each passage afresh."""

from typing import ClassVar

import numpy as np

from streamtse.chunking import CODEC_HOP, GENTSE_HOP, GRID_SAMPLES, MEL_HOP
from streamtse.runtime.audio.samples import Samples, finite
from streamtse.runtime.backends.base import Array, Backend, Workspace
from streamtse.runtime.scheduler import Scheduler

NO_TOKENS = np.zeros((0, 2), np.int64)
EXTRA_ROWS = 4  # three markers and a spare one


class Speaker:
    """One stream's slot. Both families have two tokens for each frame."""

    hop: ClassVar[int]

    def __init__(
        self, backend: Backend, scheduler: Scheduler, start: dict[str, Array], seed: int, top_k: int
    ) -> None:
        self.manifest, self.turn, self._slot = (
            backend.manifest,
            scheduler.turn,
            scheduler.take_slot(),
        )
        self.workspace, self._start = self._slot.workspace, start | {"top_k": np.array([top_k])}
        self._reference_frames = start["reference"].shape[1]
        self._random = np.random.default_rng(seed)
        self.restart()

    @staticmethod
    def encode(workspace: Workspace, samples: Samples) -> int:
        """Leave the `context`, and return its length."""
        raise NotImplementedError

    @classmethod
    def enroll(cls, backend: Backend, reference: Samples) -> dict[str, Array]:
        workspace = backend.workspace(backend.manifest.programs["enroll"])
        cls.encode(workspace, reference)
        return {"reference": workspace.read("context")}

    def restart(self) -> None:
        self.workspace.resize(**self.manifest.sizes_at(2))
        self.workspace.clear(0)
        self.workspace.resize(reference=self._reference_frames)
        for name, values in self._start.items():
            self.workspace.write(name, values)

    def speak(self, samples: Samples, spoken: Array, frames: int) -> Array:
        """Go on from the tokens `spoken` for `frames` more, and leave all ready for the codec."""
        raise NotImplementedError

    def _generate(self, stack: str, given: int, spoken: Array, frames: int) -> Array:
        """`given` places come between the reference and the tokens. All end up in `spoken`."""
        workspace, shape = self.workspace, self.manifest.tensors["uniform"].shape
        rows = self._reference_frames + given + len(spoken) + frames + EXTRA_ROWS
        workspace.resize(prompt=1 + len(spoken), rows=rows)
        workspace.write("prompt", np.pad(spoken, ((1, 0), (0, 0)))[None])
        workspace.write("uniform", self._random.random(shape, np.float32))
        workspace.run([f"{stack}_prefill"])
        frames = self._steps(f"{stack}_step", frames)
        (logits,) = self.manifest.graphs[f"{stack}_step"].outputs
        finite(workspace.read(logits))  # tokens would hide a NaN
        tokens = np.concatenate([spoken, workspace.read("tokens")[0, :frames]])
        workspace.resize(frames=len(tokens))
        workspace.write("spoken", tokens[None])
        return tokens

    def _steps(self, graph: str, frames: int) -> int:
        self.workspace.run([graph] * (frames - 1))
        return frames


class LauraTokenDecoder(Speaker):
    hop = CODEC_HOP

    @staticmethod
    def encode(workspace: Workspace, samples: Samples) -> int:
        frames = 1 + len(samples) // MEL_HOP
        workspace.resize(mel_frames=frames)
        workspace.write("window", np.pad(samples, MEL_HOP)[None, : (frames + 1) * MEL_HOP])
        workspace.run(["encoder"])
        return frames

    def speak(self, samples: Samples, spoken: Array, frames: int) -> Array:
        tokens = self._generate("selm", self.encode(self.workspace, samples), spoken, frames)
        self.workspace.run(["arlm"])
        return tokens


class GenTokenDecoder(Speaker):
    hop = GENTSE_HOP

    @staticmethod
    def encode(workspace: Workspace, samples: Samples) -> int:
        samples = np.pad(samples, (0, -len(samples) % GRID_SAMPLES))
        workspace.resize(heard=len(samples) // GENTSE_HOP)
        workspace.write("window", samples[None])
        workspace.run(["encoder"])
        return len(samples) // GENTSE_HOP

    def speak(self, samples: Samples, spoken: Array, frames: int) -> Array:
        heard = self.encode(self.workspace, samples)
        semantic = self._generate("semantic", heard, spoken[:, :1], frames)
        acoustic = self._generate("acoustic", heard + len(semantic), spoken[:, 1:], frames)
        return np.concatenate([semantic, acoustic], 1)


SPEAKERS: dict[str, type[Speaker]] = {"lauratse": LauraTokenDecoder, "gentse": GenTokenDecoder}
