"""How StarTSE reads a training batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from streamtse.chunking import Chunking
from streamtse.model.batch import Batch, BatchAdapter, ByStack, Terms
from streamtse.model.layers.kmeans import fit_codebooks
from streamtse.model.startse.config import TOKENS_PER_FRAME
from streamtse.model.startse.network import Enrolment, StarTSE


class StarAdapter(BatchAdapter):
    """The true tokens are the first two codebooks of the clean target's encoding."""

    FROZEN, LAST_STACK = ("codec",), "selm"

    def __init__(self, model: StarTSE, batch: Batch, chunking: Chunking) -> None:
        self._batch, self._chunking = batch, chunking
        self._features = model.log_mel(batch.mixture), model.log_mel(batch.reference)
        every_token, self._latents = model.codec.targets(
            batch.target, batch.mixture, model.codebooks
        )
        self.tokens = {"selm": every_token[..., :TOKENS_PER_FRAME]}
        self._read: dict[StarTSE, tuple[Tensor, Enrolment]] = {}

    @staticmethod
    def fit_untrained_codec(model: StarTSE, batches: list[Batch]) -> None:
        frames = [model.codec.encode(batch.target).flatten(0, 1) for batch in batches]
        fit_codebooks(model.codebooks.entries, torch.cat(frames))

    def _run(self, model: StarTSE, stage: Any, tokens: Tensor) -> Tensor:
        if model not in self._read:
            enrolment = model.enroll(self._features[1], self._batch.reference_frames)
            context = model.context(self._features[0], enrolment, self._chunking)
            self._read[model] = context, enrolment
        context, enrolment = self._read[model]
        return stage(context, tokens, enrolment, self._chunking)

    def logits(self, model: StarTSE, inputs: ByStack) -> ByStack:
        return {"selm": self._run(model, model.logits, inputs["selm"])}

    def other_terms(self, model: StarTSE, logits: ByStack) -> Terms:
        """Equation 6's regression. The ARLM must cope with SELM's mistakes, so it reads half."""
        true, guessed = self.tokens["selm"], logits["selm"].argmax(-1)
        tokens = torch.where(torch.rand(true.shape, device=true.device) < 0.5, guessed, true)
        pair = self._run(model, model.latents, tokens), self._latents
        return {"regression": F.l1_loss(*pair) / 2 + F.mse_loss(*pair) / 4}

    def audio(self, model: StarTSE, tokens: Tensor) -> Tensor:
        latents = self._run(model, model.latents, tokens)
        return model.codec.decode(latents, self._batch.mixture, self._chunking)
