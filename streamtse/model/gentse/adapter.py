"""How GenTSE reads a training batch."""

import torch
from torch import Tensor

from streamtse.chunking import Chunking
from streamtse.model.batch import Batch, BatchAdapter, ByStack
from streamtse.model.gentse.network import GenTSE, on_grid
from streamtse.model.layers.codebooks import nearest
from streamtse.model.layers.kmeans import fit_codebooks


class GenAdapter(BatchAdapter):
    """Turns a training batch into GenTSE's conditioning and its two kinds of target tokens."""

    FROZEN, LAST_STACK = ("encoder", "centroids", "codec"), "acoustic"

    def __init__(self, model: GenTSE, batch: Batch, chunking: Chunking) -> None:
        self._mixture, self._chunking = batch.mixture, chunking
        self._encoded_inputs = model.encode(on_grid(batch.reference)), model.encode(batch.mixture)
        self.tokens = {
            "semantic": nearest(model.semantic_frames(batch.target), model.centroids.weight),
            "acoustic": nearest(model.acoustic_frames(batch.target), model.codec.entries),
        }

    @staticmethod
    def fit_centroids(model: GenTSE, batches: list[Batch]) -> None:
        """Fit the semantic vocabulary to the targets' WavLM frames by k-means."""
        frames = [model.semantic_frames(batch.target).flatten(0, 1) for batch in batches]
        fit_codebooks(model.centroids.weight[None], torch.cat(frames))

    @staticmethod
    def fit_untrained_codec(model: GenTSE, batches: list[Batch]) -> None:
        GenAdapter.fit_centroids(model, batches)
        frames = [model.acoustic_frames(batch.target).flatten(0, 1) for batch in batches]
        fit_codebooks(model.codec.entries[None], torch.cat(frames))

    def logits(self, model: GenTSE, inputs: ByStack) -> ByStack:
        return {
            stage: model.logits(stage, *self._encoded_inputs, self.tokens | inputs)
            for stage in inputs
        }

    def audio(self, model: GenTSE, tokens: Tensor) -> Tensor:
        return model.decode(tokens, self._mixture, self._chunking)
