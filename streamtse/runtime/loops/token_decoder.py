"""Generates tokens for the models that encode each segment, or each live window, afresh.

The manifest's `decoding` says how, so this loop knows no family by name.
"""

import numpy as np

from streamtse.chunking import GRID_SAMPLES
from streamtse.runtime.audio.samples import Samples, finite
from streamtse.runtime.backends.base import Array, Backend, Workspace
from streamtse.runtime.scheduler import Scheduler
from streamtse.specs import DecodingSpec

# A frame has two tokens: both from one language model, or one from each of two.
NO_TOKENS = np.zeros((0, 2), np.int64)
EXTRA_ROWS = 4  # in the KV cache: three markers and a spare one
GENERATED = "spoken"  # the graphs' name for the buffer of the last finished stack's tokens


def encode(workspace: Workspace, decoding: DecodingSpec, samples: Samples) -> int:
    """Run the encoder, which leaves its frames in the buffer `context`. Return their count."""
    hop = decoding.encoder_hop
    if decoding.centred:
        frames = 1 + len(samples) // hop
        window = np.pad(samples, hop)[: (frames + 1) * hop]
    else:
        window = np.pad(samples, (0, -len(samples) % GRID_SAMPLES))
        frames = len(window) // hop
    workspace.resize(**{decoding.encoder_axis: frames})
    workspace.write("window", window[None])
    workspace.run(["encoder"])
    return frames


class TokenDecoder:
    """One stream's slot, and the prefills and decode steps that run in it."""

    def __init__(
        self, backend: Backend, scheduler: Scheduler, start: dict[str, Array], seed: int, top_k: int
    ) -> None:
        self.manifest, self.turn = backend.manifest, scheduler.turn
        assert self.manifest.decoding
        self.decoding, self.hop = self.manifest.decoding, self.manifest.codec.hop
        self._slot = scheduler.take_slot()
        self.workspace, self._start = self._slot.workspace, start | {"top_k": np.array([top_k])}
        self._reference_frames = start["reference"].shape[1]
        self._random = np.random.default_rng(seed)
        self.restart()

    @staticmethod
    def enroll(backend: Backend, reference: Samples) -> dict[str, Array]:
        """Encode a reference: the state that every stream of this voice starts from."""
        assert backend.manifest.decoding
        workspace = backend.workspace(backend.manifest.programs["enroll"])
        encode(workspace, backend.manifest.decoding, reference)
        return {"reference": workspace.read("context")}

    def restart(self) -> None:
        """Forget everything but the voice."""
        self.workspace.resize(**self.manifest.sizes_at(2))
        self.workspace.clear(0)
        self.workspace.resize(reference=self._reference_frames)
        for name, values in self._start.items():
            self.workspace.write(name, values)

    def generate(self, samples: Samples, prompt: Array, frames: int) -> Array:
        """Go on from the tokens `prompt` [any, 2] for `frames` more, and return them all.

        The workspace is left ready for the codec's graph.
        """
        stacks, generated = self.decoding.stacks, []
        conditioning = encode(self.workspace, self.decoding, samples)
        for stack, own_prompt in zip(stacks, np.split(prompt, len(stacks), 1), strict=True):
            generated.append(self._run_stack(stack, conditioning, own_prompt, frames))
            conditioning += len(generated[-1])  # each stack reads the tokens of those before it
        for graph in self.decoding.then:
            self.workspace.run([graph])
        return np.concatenate(generated, 1)

    def _run_stack(self, stack: str, conditioning: int, prompt: Array, frames: int) -> Array:
        """`conditioning` counts the positions between the reference and this stack's tokens."""
        workspace, shape = self.workspace, self.manifest.tensors["uniform"].shape
        rows = self._reference_frames + conditioning + len(prompt) + frames + EXTRA_ROWS
        workspace.resize(prompt=1 + len(prompt), rows=rows)
        workspace.write("prompt", np.pad(prompt, ((1, 0), (0, 0)))[None])
        workspace.write("uniform", self._random.random(shape, np.float32))
        workspace.run([f"{stack}_prefill"])
        frames = self._steps(f"{stack}_step", frames)
        (logits,) = self.manifest.graphs[f"{stack}_step"].outputs
        finite(workspace.read(logits))  # tokens would hide a NaN
        tokens = np.concatenate([prompt, workspace.read("tokens")[0, :frames]])
        workspace.resize(frames=len(tokens))
        workspace.write(GENERATED, tokens[None])
        return tokens

    def _steps(self, graph: str, frames: int) -> int:
        """Run the decode steps that follow a prefill, and return how many frames there are."""
        self.workspace.run([graph] * (frames - 1))
        return frames
