"""Keeps voices on the card, so that a stream starts with no upload."""

import weakref
from collections import defaultdict
from dataclasses import dataclass

from streamtse.runtime.backends.cuda.device import Resources
from streamtse.runtime.tensor_spec import TensorSpec


@dataclass(frozen=True, eq=False)
class Kept:
    """A part of a voice's starting state, in the card's memory."""

    address: int
    spec: TensorSpec


class VoiceMemory:
    """Hands out memory for `Kept` values, and reuses that of the ones that have been dropped.

    It is freed only with `resources`, because freeing makes every stream on the card wait.
    """

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._spare: dict[int, list[int]] = defaultdict(list)

    def take(self, spec: TensorSpec) -> Kept:
        """Return a place for a tensor. The card's context must be current."""
        spare = self._spare[spec.nbytes]
        try:
            address = spare.pop()
        except IndexError:
            address = self._resources.allocate(spec.nbytes)
        weakref.finalize(kept := Kept(address, spec), spare.append, address)
        return kept
