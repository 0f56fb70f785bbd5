"""The phases that train a generative model: k-means, teacher forcing, FLC and DPO."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from streamtse.chunking import Chunking
from streamtse.model.batch import Batch, BatchAdapter, ByStack, Terms
from streamtse.model.families import FAMILIES
from streamtse.model.gentse.adapter import GenAdapter
from streamtse.model.layers.codebooks import nearest
from streamtse.model.layers.features import full_precision
from streamtse.runtime.audio.samples import Samples
from streamtse.train.corpus import Corpus
from streamtse.train.objective import Objective
from streamtse.train.recipe import Preference


def _nll(logits: Tensor, tokens: Tensor) -> Tensor:
    """Each token's negative log-likelihood, [rows, tokens]."""
    return -logits.float().log_softmax(-1).gather(-1, tokens[..., None]).flatten(1)


class Clustering(Objective):
    """GenTSE's semantic tokens: Lloyd's method on a few batches, then gradient steps on many."""

    WEIGHTS: ClassVar = {"distortion": 1.0}

    def __init__(self, model: Any, weights: Mapping[str, float]) -> None:
        super().__init__(model, weights)
        model.requires_grad_(False).centroids.requires_grad_(True)

    @torch.no_grad()
    def begin(self, corpus: Corpus, batches: list[Batch], from_scratch: bool) -> None:
        fit = GenAdapter.fit_untrained_codec if from_scratch else GenAdapter.fit_centroids
        fit(self.model, batches)

    def terms(self, batch: Batch, chunking: Chunking) -> Terms:
        with full_precision(batch.target):
            frames, centroids = self.model.semantic_frames(batch.target), self.model.centroids
            return {"distortion": F.mse_loss(centroids(nearest(frames, centroids.weight)), frames)}


class TeacherForcing(Objective):
    """Predicts each frame's true tokens from the true tokens before it."""

    WEIGHTS: ClassVar = {"nll": 1.0, "regression": 1.0}

    def __init__(self, model: Any, weights: Mapping[str, float]) -> None:
        super().__init__(model, weights)
        adapter = FAMILIES[model.config.family].adapter
        assert adapter, "a family that is trained on tokens registers its adapter"
        self._adapter = adapter
        for name in self._adapter.FROZEN:
            model.get_submodule(name).requires_grad_(False)

    @torch.no_grad()
    def begin(self, corpus: Corpus, batches: list[Batch], from_scratch: bool) -> None:
        if from_scratch:
            self._adapter.fit_untrained_codec(self.model, batches)

    def _read(self, batch: Batch, chunking: Chunking) -> BatchAdapter:
        with torch.no_grad(), full_precision(batch.mixture):
            return self._adapter(self.model, batch, chunking)

    def _inputs(self, adapted: BatchAdapter) -> ByStack:
        return adapted.tokens

    def terms(self, batch: Batch, chunking: Chunking) -> Terms:
        adapted = self._read(batch, chunking)
        logits = adapted.logits(self.model, self._inputs(adapted))
        pairs = [(x, adapted.tokens[stage]) for stage, x in logits.items()]
        return adapted.other_terms(self.model, logits) | {
            "nll": torch.stack([_nll(*pair).mean() for pair in pairs]).sum(),
            "accuracy": torch.stack([(x.argmax(-1) == y).float().mean() for x, y in pairs]).mean(),
        }


class _WithFrozenCopy(TeacherForcing):
    def __init__(self, model: Any, weights: Mapping[str, float]) -> None:
        super().__init__(model, weights)
        shared = [model.get_submodule(name) for name in self._adapter.FROZEN]
        self.frozen = copy.deepcopy(model, {id(x): x for x in shared}).requires_grad_(False)


class FrozenConditioning(_WithFrozenCopy):
    """The inputs are the first model's own predictions, and the targets stay the true tokens."""

    def _inputs(self, adapted: BatchAdapter) -> ByStack:
        return {k: x.argmax(-1) for k, x in adapted.logits(self.frozen, adapted.tokens).items()}


class DirectPreference(_WithFrozenCopy):
    """Moves the last language model towards the draws that a scorer likes best."""

    WEIGHTS: ClassVar = {"preference": 1.0}

    def __init__(
        self,
        model: Any,
        weights: Mapping[str, float],
        settings: Preference,
        score: Callable[[Samples], float],
    ) -> None:
        super().__init__(model, weights)
        self._settings, self._score, self._stage = settings, score, self._adapter.LAST_STACK
        model.requires_grad_(False).get_submodule(self._stage).requires_grad_(True)

    def _logits(self, adapted: BatchAdapter, model: Any, tokens: Tensor) -> Tensor:
        return adapted.logits(model, {self._stage: tokens})[self._stage]

    def _best_and_worst(self, adapted: BatchAdapter) -> tuple[Tensor, Tensor]:
        """Each frame is drawn on its own from the frozen model, given the true ones before it."""
        logits = self._logits(adapted, self.frozen, adapted.tokens[self._stage])
        likely, choices = logits.topk(min(self._settings.top_k, logits.shape[-1]))
        ranks = torch.distributions.Categorical(logits=likely).sample((self._settings.candidates,))
        candidates = torch.stack([choices.gather(-1, rank[..., None])[..., 0] for rank in ranks])
        with full_precision(logits):
            sounds = (adapted.audio(self.frozen, tokens).cpu().numpy() for tokens in candidates)
            scores = torch.tensor([[self._score(row) for row in sound] for sound in sounds])
        rows = torch.arange(scores.shape[1])
        return candidates[scores.argmax(0), rows], candidates[scores.argmin(0), rows]

    def terms(self, batch: Batch, chunking: Chunking) -> Terms:
        adapted = self._read(batch, chunking)

        def gained(tokens: Tensor) -> Tensor:
            before, now = (self._logits(adapted, x, tokens) for x in (self.frozen, self.model))
            return (_nll(before, tokens) - _nll(now, tokens)).sum(1)

        best, worst = map(gained, self._best_and_worst(adapted))
        margin = self._settings.beta * (best - worst)
        return {"preference": -F.logsigmoid(margin).mean(), "margin": margin.mean()}
