"""Tells the user when an extraction kept almost nothing of a recording that has speech in it."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import numpy as np

from streamtse.chunking import MEL_HOP, SAMPLE_RATE
from streamtse.errors import VoiceError
from streamtse.runtime.audio.samples import NOTHING, Samples
from streamtse.runtime.voice import KEPT_SECONDS, speech_hops

MUTED_DB = 20


def warn_if_muted(
    extract: Callable[[Iterable[Samples]], Iterable[Samples]],
    blocks: Iterable[Samples],
    sample_rate: int,
    name: str,
) -> Iterator[Samples]:
    """Yield `extract(blocks)`. Warn at the end if speech came out over MUTED_DB quieter."""
    meter, output_energy = _InputMeter(sample_rate), 0.0
    for block in extract(map(meter.add, blocks)):
        output_energy += float(block @ block)
        yield block
    meter.finish()
    if meter.has_speech and output_energy < meter.energy * 10 ** (-MUTED_DB / 10):
        warnings.warn(
            f"Almost nothing of {name} was kept, though it has speech in it. If the reference's "
            "speaker is in it, take a reference from the same recording, or limit the loss with "
            "--max-attenuation.",
            stacklevel=2,
        )


class _InputMeter:
    """Measures the input's energy and detects speech, a few seconds at a time to bound memory."""

    def __init__(self, sample_rate: int) -> None:
        self.energy, self.has_speech = 0.0, False
        self._hop, self._window = sample_rate * MEL_HOP // SAMPLE_RATE, sample_rate * KEPT_SECONDS
        self._waiting: list[Samples] = []
        self._count = 0

    def add(self, block: Samples) -> Samples:
        """Record an audio block, and return it unchanged."""
        self._waiting.append(block)
        self._count += len(block)
        if self._count >= self._window:
            self.finish()
        return block

    def finish(self) -> None:
        """Measure the blocks that have been added since the last measurement."""
        samples = np.concatenate([NOTHING, *self._waiting])
        self._waiting, self._count = [], 0
        # Each hop's own mean is left out, as the model's input has no DC offset.
        rms = samples[: len(samples) // self._hop * self._hop].reshape(-1, self._hop).std(1)
        self.energy += float(rms @ rms) * self._hop
        with suppress(VoiceError):
            self.has_speech = self.has_speech or bool(speech_hops(rms).any())
