"""How the reference tells the encoded mixture whose voice to keep."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.model.cache.layout import MASKED

# A cosine is at most 1, so it needs a scale before the softmax can pick out a few frames.
FIRST_SHARPNESS = 8.0


class VoiceVector(nn.Module):
    """Conditions the mixture's frames on a speaker embedding, which is pooled from the reference.

    With `heads`, each frame also attends to the reference's frames that resemble it. An embedding
    knows only the kinds of voice that training held, but frames can be matched for any voice.
    """

    def __init__(self, dimension: int, heads: int = 0) -> None:
        super().__init__()
        self.frame = nn.Linear(dimension, dimension)
        self.weight = nn.Linear(dimension, 1)
        self.output = nn.Linear(dimension, dimension)
        self.norm = nn.LayerNorm(dimension)
        self.scale_shift = nn.Linear(dimension, 2 * dimension)
        self.attention = ReferenceAttention(dimension, heads) if heads else None

    def enroll(self, encoded: Tensor, present: Tensor) -> dict[str, Tensor]:
        """Turn a reference's frames [slots, frames, dimension], where `present`, into named state.

        `voice` is the embedding, [slots, dimension].
        """
        weights = torch.where(present[:, :, None], self.weight(encoded), MASKED).softmax(1)
        state = {"voice": self.norm(self.output((F.silu(self.frame(encoded)) * weights).sum(1)))}
        return state | (self.attention.enroll(encoded, present) if self.attention else {})

    def forward(self, encoded: Tensor, state: Mapping[str, Tensor]) -> Tensor:
        """Scale and shift frames [slots, frames, dimension] by the state that `enroll` gave."""
        scale_shift = self.scale_shift(state["voice"])[:, None]
        if self.attention:
            scale_shift = scale_shift + self.attention(encoded, state)
        scale, shift = scale_shift.chunk(2, 2)
        return encoded * (1 + scale) + shift


class ReferenceAttention(nn.Module):
    """Cross-attention by cosine similarity. Queries and keys share one projection."""

    def __init__(self, dimension: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.match = nn.Linear(dimension, dimension)
        self.value = nn.Linear(dimension, dimension)
        self.sharpness = nn.Parameter(torch.ones(heads, 1, 1))
        self.output = nn.Linear(dimension, 2 * dimension, bias=False)

    def enroll(self, encoded: Tensor, present: Tensor) -> dict[str, Tensor]:
        """Give the reference's keys, values and mask, laid out for `forward`'s two products."""
        return {
            "voice_keys": (self._directions(encoded) * (FIRST_SHARPNESS * self.sharpness)).mT,
            "voice_values": self._by_head(self.value(encoded)),
            "voice_mask": torch.where(present, 0.0, MASKED)[:, None, None],
        }

    def forward(self, encoded: Tensor, state: Mapping[str, Tensor]) -> Tensor:
        """Give each frame's own scale and shift, [slots, frames, 2 * dimension]."""
        scores = self._directions(encoded) @ state["voice_keys"] + state["voice_mask"]
        attended = scores.softmax(3) @ state["voice_values"]
        return self.output(attended.transpose(1, 2).flatten(2))

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)

    def _directions(self, encoded: Tensor) -> Tensor:
        x = self._by_head(self.match(encoded))
        return x / ((x * x).sum(3, keepdim=True) + 1e-4).sqrt()
