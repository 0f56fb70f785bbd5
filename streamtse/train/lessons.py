"""One batch as a family of token models reads it: all that the phases of training ask of one."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from streamtse.chunking import Chunking
from streamtse.model.gentse.network import GenTSE, on_grid
from streamtse.model.layers.codebooks import nearest
from streamtse.model.layers.kmeans import fit_codebooks
from streamtse.model.startse.config import TOKENS_PER_FRAME
from streamtse.model.startse.network import Enrolment, StarTSE
from streamtse.train.mixing import Batch
from streamtse.train.objective import Terms

Staged = dict[str, Tensor]  # by the name of the language model, in the order that they run


class Lesson:
    FROZEN: ClassVar[tuple[str, ...]]  # the modules that make it, which never learn
    SPEAKING: ClassVar[str]  # the language model whose tokens become sound
    tokens: Staged  # the true ones

    def __init__(self, model: Any, batch: Batch, chunking: Chunking) -> None:
        raise NotImplementedError

    @staticmethod
    def fit_untrained_codec(model: Any, batches: list[Batch]) -> None:
        """Random codebooks lie far from a random encoder's frames, which would all be one token."""
        raise NotImplementedError

    def logits(self, model: Any, inputs: Staged) -> Staged:
        """For each stage in `inputs`, each frame's logits given that stage's frames before it."""
        raise NotImplementedError

    def other_terms(self, model: Any, logits: Staged) -> Terms:
        return {}

    def audio(self, model: Any, tokens: Tensor) -> Tensor:
        raise NotImplementedError


class StarLesson(Lesson):
    FROZEN, SPEAKING = ("codec",), "selm"

    def __init__(self, model: StarTSE, batch: Batch, chunking: Chunking) -> None:
        self._batch, self._chunking = batch, chunking
        self._features = model.log_mel(batch.mixture), model.log_mel(batch.reference)
        every_token = model.codebooks.quantise(self._encoded(model, batch))
        self._latents = model.codebooks(every_token)
        self.tokens = {"selm": every_token[..., :TOKENS_PER_FRAME]}
        self._read: dict[StarTSE, tuple[Tensor, Enrolment]] = {}

    @staticmethod
    def _encoded(model: Any, batch: Batch) -> Tensor:
        return model.codec.encoder(batch.target)

    @staticmethod
    def fit_untrained_codec(model: StarTSE, batches: list[Batch]) -> None:
        frames = [StarLesson._encoded(model, batch).flatten(0, 1) for batch in batches]
        fit_codebooks(model.codebooks.entries, torch.cat(frames))

    def _run(self, model: StarTSE, stage: Any, tokens: Tensor) -> Tensor:
        if model not in self._read:
            enrolment = model.enroll(self._features[1], self._batch.reference_frames)
            context = model.context(self._features[0], enrolment, self._chunking)
            self._read[model] = context, enrolment
        context, enrolment = self._read[model]
        return stage(context, tokens, enrolment, self._chunking)

    def logits(self, model: StarTSE, inputs: Staged) -> Staged:
        return {"selm": self._run(model, model.logits, inputs["selm"])}

    def other_terms(self, model: StarTSE, logits: Staged) -> Terms:
        """Equation 6's regression. The ARLM must cope with SELM's mistakes, so it reads half."""
        true, guessed = self.tokens["selm"], logits["selm"].argmax(-1)
        tokens = torch.where(torch.rand(true.shape, device=true.device) < 0.5, guessed, true)
        pair = self._run(model, model.latents, tokens), self._latents
        return {"regression": F.l1_loss(*pair) / 2 + F.mse_loss(*pair) / 4}

    def audio(self, model: StarTSE, tokens: Tensor) -> Tensor:
        latents = self._run(model, model.latents, tokens)
        return model.decode(latents, self._batch.mixture, self._chunking)


class GenLesson(Lesson):
    FROZEN, SPEAKING = ("encoder", "centroids", "codec"), "acoustic"

    def __init__(self, model: GenTSE, batch: Batch, chunking: Chunking) -> None:
        self._heard = model.encode(on_grid(batch.reference)), model.encode(batch.mixture)
        self.tokens = {
            "semantic": nearest(model.semantic_frames(batch.target), model.centroids.weight),
            "acoustic": nearest(model.acoustic_frames(batch.target), model.codec.entries),
        }

    @staticmethod
    def fit_centroids(model: GenTSE, batches: list[Batch]) -> None:
        frames = [model.semantic_frames(batch.target).flatten(0, 1) for batch in batches]
        fit_codebooks(model.centroids.weight[None], torch.cat(frames))

    @staticmethod
    def fit_untrained_codec(model: GenTSE, batches: list[Batch]) -> None:
        GenLesson.fit_centroids(model, batches)
        frames = [model.acoustic_frames(batch.target).flatten(0, 1) for batch in batches]
        fit_codebooks(model.codec.entries[None], torch.cat(frames))

    def logits(self, model: GenTSE, inputs: Staged) -> Staged:
        return {stage: model.logits(stage, *self._heard, self.tokens | inputs) for stage in inputs}

    def audio(self, model: GenTSE, tokens: Tensor) -> Tensor:
        return model.codec(tokens)


LESSONS: dict[str, type[Lesson]] = {"startse": StarLesson, "gentse": GenLesson}
