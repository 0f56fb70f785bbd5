"""Cuts a recording into segments. Each is prompted with the tokens of its overlap."""

import numpy as np

from streamtse.chunking import GRID_SAMPLES
from streamtse.runtime.audio.dc_offset import OffsetRemover
from streamtse.runtime.audio.samples import NOTHING, Samples, finite
from streamtse.runtime.loops.token_decoder import NO_TOKENS, TokenDecoder

SEAM_SAMPLES = 1_280


class Segmenter:
    """Runs an offline model on one recording, a segment at a time."""

    def __init__(self, decoder: TokenDecoder) -> None:
        self._decoder, self._tokens = decoder, NO_TOKENS
        self.activities: list[float] = []
        self._offline = decoder.manifest.offline
        self._waiting: list[Samples] = []
        self._count = 0
        self._shared = NOTHING  # what the last segment made of the overlap

    def close(self) -> None:
        """Drop the samples that are waiting."""
        self._waiting.clear()

    def completes_chunk(self, samples: int) -> bool:
        """Return whether feeding this many more samples would run a segment."""
        return self._count + samples > self._offline.segment_samples

    def feed(self, samples: Samples) -> Samples:
        """Take 16 kHz samples, and return the output that no later segment will overlap."""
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
        """Run the last segment, and return its output."""
        return self._segment(np.concatenate(self._waiting)) if self._count else NOTHING

    def _segment(self, samples: Samples) -> Samples:
        decoder, workspace = self._decoder, self._decoder.workspace
        shared, overlap = self._shared, self._offline.overlap_samples
        samples = OffsetRemover()(samples)  # Segments overlap, so each is centred on its own.
        mixture = np.pad(samples, (0, -len(samples) % GRID_SAMPLES))
        frames = len(mixture) // decoder.hop - len(self._tokens)
        loudness = np.sqrt(np.square(shared).mean()) if len(shared) else -1
        with decoder.turn():
            tokens = decoder.generate(samples, self._tokens, frames)
            workspace.write("mixture", mixture[None])
            workspace.write("loudness", np.array([[loudness]], np.float32))
            workspace.run(["codec_segment"])
        output = finite(workspace.read("output")[0])[: len(samples)]
        if len(shared):
            # Mid-overlap, both segments have the same tokens on either side.
            ramp = np.clip((np.arange(overlap) - overlap / 2) / SEAM_SAMPLES + 0.5, 0, 1)
            output[:overlap] = shared + (output[:overlap] - shared) * np.sin(ramp * np.pi / 2) ** 2
        self._tokens, self._shared = tokens[-overlap // decoder.hop :], output[-overlap:].copy()
        return output
