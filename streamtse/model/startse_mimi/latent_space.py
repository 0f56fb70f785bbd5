"""The geometry of Mimi's latents, as its first two codebooks show it."""

import torch
from torch import Tensor, nn

from streamtse.model.layers.features import full_precision

# At first, the logits fall by one for each so many squared units of distance.
FIRST_TEMPERATURE = 30.0


class LatentSpace(nn.Module):
    """Standardises latents, and scores tokens by their distance from a latent.

    Distances rank all of a codebook at once, so its 2,048 classes need not be learned one by one.
    """

    centre: Tensor
    unit: Tensor
    directions: Tensor
    lengths: Tensor

    def __init__(self, entries: Tensor) -> None:
        """`entries` is [2, size, width]. Each codebook fills one half of the width."""
        super().__init__()
        books = torch.stack([x.chunk(len(entries), 1)[i] for i, x in enumerate(entries)])
        centre, unit = books.mean(1, keepdim=True), books.square().mean((1, 2), True).sqrt()
        books = (books - centre) / unit
        constants = {
            "centre": centre.flatten(),
            "unit": unit.expand_as(centre).flatten(),
            "directions": 2 * books.mT / FIRST_TEMPERATURE,
            "lengths": books.square().sum(2) / FIRST_TEMPERATURE,
        }
        for name, x in constants.items():
            self.register_buffer(name, x.contiguous(), persistent=False)
        self.sharpness = nn.Parameter(torch.ones(len(books), 1))

    def standardised(self, latents: Tensor) -> Tensor:
        """Centre latents [..., width], and bring both of their halves to about unit size."""
        return (latents - self.centre) / self.unit

    def logits(self, latents: Tensor) -> Tensor:
        """Score each token for latents [slots, frames, width], as [slots, frames, 2, size]."""
        halves = self.standardised(latents).chunk(len(self.directions), 2)
        with full_precision(latents):
            products = [x @ book for x, book in zip(halves, self.directions, strict=True)]
        return (torch.stack(products, 2) - self.lengths) * self.sharpness
