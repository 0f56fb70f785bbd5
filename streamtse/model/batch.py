"""A training batch, and the interface through which a family of token models reads one."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from streamtse.chunking import Chunking

Terms = dict[str, Tensor]  # a loss's terms, by their names in the log
ByStack = dict[str, Tensor]  # by the name of the language model, in the order that they run


class Batch(NamedTuple):
    """Examples on the first axis. The target keeps the mixture's room and line, but no noise."""

    mixture: Tensor
    target: Tensor  # all zeros where the speaker is absent
    reference: Tensor  # padded on the left
    reference_frames: Tensor
    identity: Tensor  # speaker and speed, as one class

    def to(self, device: torch.device) -> "Batch":
        """Move every tensor to a device."""
        return Batch(*(x.to(device) for x in self))


class BatchAdapter:
    """One batch as a family reads it: all that teacher forcing, FLC and DPO ask of a family."""

    FROZEN: ClassVar[tuple[str, ...]]  # the modules that make the true tokens, and never learn
    LAST_STACK: ClassVar[str]  # the language model whose tokens become sound
    tokens: ByStack  # the true ones

    def __init__(self, model: Any, batch: Batch, chunking: Chunking) -> None:
        raise NotImplementedError

    @staticmethod
    def fit_untrained_codec(model: Any, batches: list[Batch]) -> None:
        """Fit random codebooks to a random encoder's frames, which would else all be one token."""
        raise NotImplementedError

    def logits(self, model: Any, inputs: ByStack) -> ByStack:
        """For each stack in `inputs`, each frame's logits given that stack's frames before it."""
        raise NotImplementedError

    def other_terms(self, model: Any, logits: ByStack) -> Terms:
        """The loss's terms other than the tokens' likelihood."""
        return {}

    def audio(self, model: Any, tokens: Tensor) -> Tensor:
        """Decode the last stack's tokens to [examples, samples]."""
        raise NotImplementedError
