"""What the loop asks of each way to train."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from streamtse.chunking import Chunking
from streamtse.errors import SettingError
from streamtse.model.batch import Batch, Terms
from streamtse.train.corpus import Corpus


class Objective(nn.Module):
    """A model with the loss that trains it, and any weights that only training needs."""

    WEIGHTS: ClassVar[dict[str, float]]  # of the terms that make up the loss
    criterion = "loss"  # the held-out term that picks the checkpoint
    # Whether a step can be a CUDA graph: it never waits for the GPU, nor copies from the host.
    capturable = False

    def __init__(self, model: Any, weights: Mapping[str, float]) -> None:
        super().__init__()
        if unknown := weights.keys() - self.WEIGHTS.keys():
            raise SettingError(
                f"This loss has no term {min(unknown)}. In loss_weights, name "
                f"{', '.join(self.WEIGHTS)}."
            )
        self.model, self._weights = model, self.WEIGHTS | dict(weights)

    def begin(self, corpus: Corpus, batches: list[Batch], from_scratch: bool) -> None:
        """Fit what is not learnt by gradients, before a run's first step."""

    def terms(self, batch: Batch, chunking: Chunking) -> Terms:
        """Return the loss's terms for a batch, and any other figures for the log."""
        raise NotImplementedError

    def forward(self, batch: Batch, chunking: Chunking) -> tuple[Tensor, Terms]:
        """Return the loss, and its terms for the log."""
        terms = self.terms(batch, chunking)
        loss = torch.stack([w * terms[k] for k, w in self._weights.items() if k in terms]).sum()
        return loss, {name: x.detach() for name, x in (terms | {"loss": loss}).items()}
