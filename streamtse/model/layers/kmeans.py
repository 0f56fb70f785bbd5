"""K-means on the training device, for the vocabularies that no pretrained model supplies."""

import torch
from torch import Tensor

from streamtse.model.layers.codebooks import nearest

ROUNDS = 20


def spread_over(entries: Tensor, vectors: Tensor) -> None:
    """Initialise `entries` [size, width] in place with evenly spaced rows of `vectors`."""
    entries.copy_(vectors[torch.linspace(0, len(vectors) - 1, len(entries)).long()])


def fit_codebooks(codebooks: Tensor, vectors: Tensor) -> None:
    """Fit `codebooks` [codebooks, size, width] in place to `vectors` [count, width].

    Each codebook is fitted to the residual that the ones before it leave.
    """
    for entries in codebooks:
        spread_over(entries, vectors)
        for _ in range(ROUNDS):
            # Each centroid counts as a member of its own cluster, so an empty cluster stays put.
            members = nearest(vectors, entries)
            counts = members.bincount(minlength=len(entries))[:, None] + 1
            entries.copy_(entries.index_add(0, members, vectors) / counts)
        vectors = vectors - entries[nearest(vectors, entries)]
