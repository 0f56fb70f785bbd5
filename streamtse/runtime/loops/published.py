"""LauraTSE as published: one pass over both whole, until the model stops."""

import numpy as np

from streamtse.chunking import SAMPLE_RATE
from streamtse.errors import AudioError, SettingError
from streamtse.runtime.audio.samples import Samples, finite
from streamtse.runtime.backends.base import Backend
from streamtse.runtime.loops.token_decoder import NO_TOKENS, TokenDecoder
from streamtse.runtime.scheduler import Scheduler

MOST_FRAMES = 750
LEAST_PEAK = 1e-30


class _UntilTheEnd(TokenDecoder):
    def _steps(self, graph: str, frames: int) -> int:
        end = self.decoding.end_token
        self.workspace.write("may_end", np.array([1]))
        for frame in range(1, frames):
            self.workspace.run([graph])
            if end in self.workspace.read("tokens")[0, frame]:
                return frame
        return frames


def as_published(
    backend: Backend,
    scheduler: Scheduler,
    mixture: Samples,
    reference: Samples,
    seed: int,
    top_k: int,
) -> Samples:
    """The output is brought to the reference's peak."""
    for name, samples in (("mixture", mixture), ("reference", reference)):
        check_published_length(backend, name, len(samples) / SAMPLE_RATE)
    with scheduler.turn():
        start = TokenDecoder.enroll(backend, reference)
        decoder = _UntilTheEnd(backend, scheduler, start, seed, top_k)
        most = min(MOST_FRAMES, backend.manifest.sizes["frames"][2])
        if len(decoder.generate(mixture, NO_TOKENS, most)) == most < MOST_FRAMES:
            raise _too_long("output", backend.manifest.context_seconds)
        decoder.workspace.run(["codec_segment"])
    output = finite(decoder.workspace.read("decoded")[0])
    return output * (np.abs(reference).max() / np.abs(output).max(initial=LEAST_PEAK))


def check_published_length(backend: Backend, name: str, seconds: float) -> None:
    """Refuse audio too long for one pass, or a model that has no published procedure."""
    if not (decoding := backend.manifest.decoding) or decoding.end_token is None:
        raise SettingError("Only LauraTSE has a published procedure. Leave out --as-published.")
    if seconds > backend.manifest.offline.context_samples / SAMPLE_RATE:
        raise _too_long(name, backend.manifest.context_seconds)


def _too_long(name: str, seconds: float) -> AudioError:
    return AudioError(
        f"As published, the {name} is handled in one pass, and this bundle takes {seconds:g} s at "
        "most. Leave out --as-published, or export with a longer --context."
    )
