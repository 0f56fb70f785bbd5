"""Audio that waits for the output that it belongs with."""

import numpy as np

from streamtse.runtime.audio.samples import NOTHING, Samples


class SampleQueue:
    """A first-in, first-out queue of samples. It does not copy what it is given."""

    def __init__(self) -> None:
        self._blocks: list[Samples] = [NOTHING]

    def __len__(self) -> int:
        return sum(map(len, self._blocks))

    def add(self, samples: Samples) -> None:
        """Put samples at the back."""
        self._blocks.append(samples)

    def take(self, count: int) -> Samples:
        """Remove so many samples from the front, and return them."""
        waiting = np.concatenate(self._blocks) if self._blocks[1:] else self._blocks[0]
        rest = waiting[count:]
        # A short view must not keep a long packet alive.
        self._blocks = [rest.copy() if len(rest) <= count else rest]
        return waiting[:count]
