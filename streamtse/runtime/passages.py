"""Drives LauraTSE, which reads each passage afresh: live windows, or offline segments."""

from typing import Any

import numpy as np

from streamtse.chunking import CODEC_HOP, GRID_SAMPLES, MEL_HOP, SAMPLE_RATE
from streamtse.errors import AudioError
from streamtse.runtime.backends.base import Array, Backend, Workspace
from streamtse.runtime.samples import NOTHING, Samples, finite
from streamtse.runtime.scheduler import Scheduler

NO_TOKENS = np.zeros((0, 2), np.int64)
SEAM_SAMPLES = 1_280
PUBLISHED_MOST_FRAMES = 750
PUBLISHED_LEAST_PEAK = 1e-30


def _encode(workspace: Workspace, samples: Samples) -> None:
    frames = 1 + len(samples) // MEL_HOP
    workspace.resize(mel_frames=frames)
    workspace.write("window", np.pad(samples, MEL_HOP)[None, : (frames + 1) * MEL_HOP])
    workspace.run(["encoder"])


def encoded_reference(backend: Backend, reference: Samples) -> dict[str, Array]:
    workspace = backend.workspace(backend.manifest.programs["enroll"])
    _encode(workspace, reference)
    return {"reference": workspace.read("context")}


class _Passages:
    def __init__(
        self, backend: Backend, scheduler: Scheduler, start: dict[str, Array], seed: int, top_k: int
    ) -> None:
        self._manifest, self._scheduler, self._slot = (
            backend.manifest,
            scheduler,
            scheduler.take_slot(),
        )
        self._workspace, self._start = self._slot.workspace, start | {"top_k": np.array([top_k])}
        self._reference_frames = start["reference"].shape[1]
        self._random = np.random.default_rng(seed)
        self._restart()

    def _restart(self) -> None:
        self._workspace.resize(**self._manifest.sizes_at(2))
        self._workspace.clear(0)
        self._workspace.resize(reference=self._reference_frames)
        for name, values in self._start.items():
            self._workspace.write(name, values)
        self._window, self._tokens = NOTHING, NO_TOKENS

    def _speak(self, samples: Samples, spoken: Array, frames: int, may_end: bool = False) -> Array:
        """Go on from the tokens `spoken` for `frames` more. Leave the latents; return tokens."""
        workspace, manifest = self._workspace, self._manifest
        _encode(workspace, samples)
        # The last of the mel frames, three markers and a spare row make five.
        rows = self._reference_frames + len(samples) // MEL_HOP + 5 + len(spoken) + frames
        workspace.resize(prompt=1 + len(spoken), rows=rows)
        workspace.write("prompt", np.pad(spoken, ((1, 0), (0, 0)))[None])
        shape = manifest.tensors["uniform"].shape
        workspace.write("uniform", self._random.random(shape, np.float32))
        workspace.write("may_end", np.array([int(may_end)]))
        workspace.run(["selm_prefill"])
        if may_end:
            frames = self._run_to_the_end(frames)
        else:
            workspace.run(["selm_step"] * (frames - 1))
        tokens = np.concatenate([spoken, workspace.read("tokens")[0, :frames]])
        workspace.resize(frames=len(tokens))
        workspace.write("spoken", tokens[None])
        workspace.run(["arlm"])
        return tokens

    def _run_to_the_end(self, most: int) -> int:
        end = self._manifest.config["codebook_size"]
        for frame in range(1, most):
            self._workspace.run(["selm_step"])
            if end in self._workspace.read("tokens")[0, frame]:
                return frame
        return most


class WindowLoop(_Passages):
    """Each chunk rereads the window that it ends, prompted with the tokens already emitted."""

    def process(self, chunk: Samples, first: bool) -> Samples:
        if first and len(self._window):
            self._restart()
        manifest, workspace = self._manifest, self._workspace
        chunking, delay = manifest.chunking, manifest.delay_samples
        heard = np.concatenate([self._window, chunk])
        self._window = heard[-chunking.context_samples :]
        earlier = (len(self._window) - len(chunk)) // CODEC_HOP
        spoken = self._tokens[len(self._tokens) - earlier :]
        with self._scheduler.turn():
            self._tokens = self._speak(self._window, spoken, chunking.codec_frames)
            workspace.write("mixture", np.pad(heard, (delay, 0))[None, -len(chunk) - delay :])
            workspace.write("active", np.array([1]))
            workspace.run(manifest.programs["first" if first else "next"])
        return workspace.read("output")[0]


class Segmenter(_Passages):
    """Cuts a recording into segments. Each is prompted with the tokens of its overlap."""

    def __init__(self, backend: Backend, *arguments: Any) -> None:
        super().__init__(backend, *arguments)
        self.activities: list[float] = []
        self._offline = backend.manifest.offline
        self._waiting: list[Samples] = []
        self._count = 0
        self._shared = NOTHING  # what the last segment made of the overlap

    def close(self) -> None:
        self._waiting.clear()

    def completes_chunk(self, samples: int) -> bool:
        return self._count + samples > self._offline.segment_samples

    def feed(self, samples: Samples) -> Samples:
        length, overlap = self._offline.segment_samples, self._offline.overlap_samples
        self._waiting.append(samples.copy())
        self._count += len(samples)
        pieces = [NOTHING]
        if self._count > length:
            waiting = np.concatenate(self._waiting)
            while len(waiting) > length:
                pieces.append(self._segment(waiting[:length])[:-overlap])
                waiting = waiting[length - overlap :]
            self._waiting, self._count = [waiting], len(waiting)
        return np.concatenate(pieces)

    def finish(self) -> Samples:
        return self._segment(np.concatenate(self._waiting)) if self._count else NOTHING

    def _segment(self, samples: Samples) -> Samples:
        workspace, shared, overlap = self._workspace, self._shared, self._offline.overlap_samples
        mixture = np.pad(samples, (0, -len(samples) % GRID_SAMPLES))
        frames = len(mixture) // CODEC_HOP - len(self._tokens)
        loudness = np.sqrt(np.square(shared).mean()) if len(shared) else -1
        with self._scheduler.turn():
            tokens = self._speak(samples, self._tokens, frames)
            workspace.write("mixture", mixture[None])
            workspace.write("loudness", np.array([[loudness]], np.float32))
            workspace.run(["codec_segment"])
        output = finite(workspace.read("output")[0])[: len(samples)]
        if len(shared):
            # Mid-overlap, both segments have the same tokens on either side.
            ramp = np.clip((np.arange(overlap) - overlap / 2) / SEAM_SAMPLES + 0.5, 0, 1)
            output[:overlap] = shared + (output[:overlap] - shared) * np.sin(ramp * np.pi / 2) ** 2
        self._tokens, self._shared = tokens[-overlap // CODEC_HOP :], output[-overlap:].copy()
        return output


class Published(_Passages):
    """One pass over both whole, until the model stops, brought to the reference's peak."""

    def __init__(
        self, backend: Backend, scheduler: Scheduler, mixture: Samples, reference: Samples,
        seed: int, top_k: int,
    ) -> None:  # fmt: skip
        for name, samples in (("mixture", mixture), ("reference", reference)):
            check_published_length(backend, name, len(samples) / SAMPLE_RATE)
        with scheduler.turn():
            super().__init__(backend, scheduler, encoded_reference(backend, reference), seed, top_k)
            most = min(PUBLISHED_MOST_FRAMES, self._manifest.sizes["frames"][2])
            frames = len(self._speak(mixture, NO_TOKENS, most, may_end=True))
            if frames == most < PUBLISHED_MOST_FRAMES:
                raise _too_long("output", self._manifest.context_seconds)
            self._workspace.run(["codec_segment"])
        output = finite(self._workspace.read("decoded")[0])
        peak = np.abs(output).max(initial=PUBLISHED_LEAST_PEAK)
        self.output = output * (np.abs(reference).max() / peak)


def check_published_length(backend: Backend, name: str, seconds: float) -> None:
    if seconds > backend.manifest.offline.context_samples / SAMPLE_RATE:
        raise _too_long(name, backend.manifest.context_seconds)


def _too_long(name: str, seconds: float) -> AudioError:
    return AudioError(
        f"As published, the {name} is handled in one pass, and this bundle takes {seconds:g} s at "
        "most. Leave out --as-published, or export with a longer --context."
    )
