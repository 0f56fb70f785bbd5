"""K-means on the training device, for the vocabularies that no pretrained model supplies."""

import torch
from torch import Tensor

from streamtse.model.layers.codebooks import nearest

ROUNDS = 20


def spread_over(entries: Tensor, vectors: Tensor) -> None:
    entries.copy_(vectors[torch.linspace(0, len(vectors) - 1, len(entries)).long()])


def fit_codebooks(codebooks: Tensor, vectors: Tensor) -> None:
    """Fit [books, size, width] in place, each book to what those before it leave over."""
    for entries in codebooks:
        spread_over(entries, vectors)
        for _ in range(ROUNDS):
            # An entry counts as a member of itself, so that one with no others stays put.
            members = nearest(vectors, entries)
            counts = members.bincount(minlength=len(entries))[:, None] + 1
            entries.copy_(entries.index_add(0, members, vectors) / counts)
        vectors = vectors - entries[nearest(vectors, entries)]
