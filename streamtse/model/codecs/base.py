"""The interface of every codec. Shared code never asks which codec it has."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor, nn

from streamtse.chunking import Chunking, Offline
from streamtse.model.layers.codebooks import Codebooks
from streamtse.specs import CodecSpec

if TYPE_CHECKING:
    from streamtse.model.startse.config import ModelConfig


class Codec(nn.Module):
    """Turns latents [slots, frames, dimension] into 16 kHz samples, and speech into latents.

    A codec that streams has two forms that must agree: `decode` for a whole signal, and `step`
    for one chunk with explicit state. One that only runs offline needs no `step`.
    """

    spec: CodecSpec
    # A generative codec makes speech anew. Any other filters the mixture.
    generative: ClassVar[bool] = True
    # What `step` is given of the chunk's mixture: "mixture", its samples with the mel hop before
    # them, or "spectrum", its short-time Fourier transform.
    conditioning: ClassVar[str] = "mixture"
    # Whether a stream's first chunk needs a graph of its own.
    first_chunk_differs = False
    # Whether it brings trained weights and codebooks of its own, whatever the model starts from.
    pretrained: ClassVar[bool] = False

    @classmethod
    def require_cacheable(cls, config: "ModelConfig") -> None:
        """Refuse settings with which a step's cost would grow with the stream."""

    def frames(self, chunking: Chunking) -> int:
        """The frames of tokens in one chunk."""
        return chunking.samples // self.spec.hop

    def latent_positions(self, chunking: Chunking) -> slice:
        """Where in the ARLM's block, [mixture's frames, tokens], the latents are read."""
        return slice(-self.frames(chunking), None)

    def encode(self, samples: Tensor) -> Tensor:
        """Map clean speech [slots, samples] to the latents that its tokens quantise."""
        raise NotImplementedError

    def own_codebooks(self, codebooks: Codebooks) -> None:
        """Fill a new model's codebooks, if the codec is pretrained."""

    def targets(
        self, target: Tensor, mixture: Tensor, codebooks: Codebooks
    ) -> tuple[Tensor, Tensor]:
        """What a model must learn to give: tokens [slots, frames, codebooks], and latents."""
        tokens = codebooks.quantise(self.encode(target))
        return tokens, codebooks(tokens)

    def decode(self, latents: Tensor, mixture: Tensor, chunking: Chunking | Offline) -> Tensor:
        """Decode a whole signal, aligned with `mixture` [slots, samples].

        With chunks, it is what a stream gives, and its last `spec.delay` samples are not final.
        Offline, it is one segment, whose level the caller then fits to the mixture.
        """
        raise NotImplementedError

    def state_shapes(self, chunking: Chunking) -> dict[str, tuple[int, ...]]:
        """The name and shape of each part of one stream's state. All start at zero."""
        return {}

    def caches(self, slots: int, chunking: Chunking | Offline) -> dict[str, Tensor]:
        """Any further state, which `step` updates in place, as meta tensors (shapes and types)."""
        return {}

    def step(
        self, latents: Tensor, conditioning: Tensor, state: Mapping[str, Tensor], first: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Decode one chunk. Return [slots, spec.delay + chunk] samples, and the new state.

        The first `spec.delay` samples are overlap-added to the last ones of the chunk before.
        """
        raise NotImplementedError
