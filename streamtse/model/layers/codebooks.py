"""Residual vector quantisation, which turns vectors into tokens and back."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def nearest(vectors: Tensor, entries: Tensor) -> Tensor:
    """Return the index [...] of the entry [size, width] nearest to each vector [..., width]."""
    return (entries.square().sum(1) - 2 * vectors @ entries.T).argmin(-1)


class Codebooks(nn.Module):
    """A series of codebooks, each of which quantises the error left by those before it."""

    entries: Tensor

    def __init__(self, count: int, size: int, dimension: int) -> None:
        super().__init__()
        self.register_buffer("entries", torch.randn(count, size, dimension))

    def forward(self, tokens: Tensor) -> Tensor:
        """Turn tokens [..., n] into vectors [..., dimension], summed over n codebooks."""
        count, size = tokens.shape[-1], self.entries.shape[1]
        starts = torch.arange(count, device=tokens.device) * size
        return F.embedding(tokens + starts, self.entries[:count].flatten(0, 1)).sum(-2)

    def quantise(self, vectors: Tensor) -> Tensor:
        """Turn vectors [..., dimension] into tokens [..., codebooks]."""
        tokens = []
        for entries in self.entries:
            tokens.append(nearest(vectors, entries))
            vectors = vectors - entries[tokens[-1]]
        return torch.stack(tokens, -1)
