"""The speaker classifier that teaches an embedding. Only training uses it."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.chunking import MEL_HOP
from streamtse.train.corpus import Corpus
from streamtse.train.mixing import SPEEDS

SHARPNESS, SPREAD = 14.0, 0.02
FITTING_BATCH = 32


class SpeakerClasses(nn.Module):
    """A class is a speaker's vector plus a speed's, so that each example teaches many classes."""

    def __init__(self, speakers: int, dimension: int) -> None:
        super().__init__()
        self.speakers = nn.Parameter(SPREAD * torch.randn(speakers, 1, dimension))
        self.speeds = nn.Parameter(SPREAD / 4 * torch.randn(len(SPEEDS), dimension))

    @torch.no_grad()
    def fit(self, corpus: Corpus, enroll: Callable[[Tensor, Tensor], Tensor], frames: int) -> None:
        """Start each class at its voice's embedding, so that a trained model is not torn up."""
        device, count, samples = self.speeds.device, len(corpus.lengths), frames * MEL_HOP

        def embed(speakers: Tensor, speed: float) -> Tensor:
            cuts = [corpus.cut(x, 0, round(samples * speed)) for x in speakers.tolist()]
            played = torch.fft.irfft(torch.fft.rfft(torch.tensor(np.array(cuts))), samples)
            return enroll(played.to(device), torch.full_like(speakers, frames).to(device)).float()

        voices = torch.cat([embed(x, 1.0) for x in torch.arange(count).split(FITTING_BATCH)])
        self.speakers[:count, 0] = SPREAD * voices
        some = torch.linspace(0, count - 1, 2 * FITTING_BATCH).long()
        for index, speed in enumerate(SPEEDS):
            self.speeds[index] = SPREAD * (embed(some, speed) - voices[some]).mean(0)

    def forward(self, voices: Tensor, identity: Tensor) -> Tensor:
        """The loss of embeddings [examples, dimension] whose classes are `identity`."""
        classes = F.normalize((self.speakers + self.speeds).flatten(0, 1))
        cosine = F.normalize(voices.float()) @ classes.T
        return F.cross_entropy(SHARPNESS * cosine, identity)
