"""The speaker encoder. It reads the reference and the mixture alike, so they can be compared."""

import torch
from torch import Tensor, nn

from streamtse.model.bandsplit.config import BandSplitConfig
from streamtse.model.bandsplit.memory import Memory
from streamtse.model.layers.features import MEL_BANDS

TAPS = 3


def history_frames(layer: int) -> int:
    """How far back a layer reads. Each one's taps are a frame further apart than the last's."""
    return (TAPS - 1) * (1 + layer)


class TimeDelayLayer(nn.Module):
    """A residual layer that reads the present frame and two earlier ones."""

    def __init__(self, width: int, history: int) -> None:
        super().__init__()
        self.history, self.dilation = history, history // (TAPS - 1)
        self.norm = nn.LayerNorm(width)
        self.expand = nn.Linear(TAPS * width, width)
        self.contract = nn.Linear(width, width)

    def forward(self, x: Tensor, memory: Memory, name: str) -> Tensor:
        past = memory.with_history(name, self.norm(x), self.history)
        taps = [past[:, at : at + x.shape[1]] for at in range(0, self.history + 1, self.dilation)]
        return x + self.contract(self.expand(torch.cat(taps, 2)).relu())


class SpeakerEncoder(nn.Module):
    """Gives each frame an embedding, whose mean over a recording is the speaker's."""

    def __init__(self, config: BandSplitConfig) -> None:
        super().__init__()
        width = config.voice_width
        self.input = nn.Linear(MEL_BANDS, width)
        self.layers = nn.ModuleList(
            TimeDelayLayer(width, history_frames(layer)) for layer in range(config.voice_layers)
        )
        self.norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, 2 * width)
        self.output = nn.Linear(2 * width, config.dimension + 1)

    def forward(self, log_mel: Tensor, memory: Memory) -> Tensor:
        """Map [slots, frames, MEL_BANDS] to [slots, frames, dimension], causally."""
        x = self.input(log_mel)
        for index, layer in enumerate(self.layers):
            x = layer(x, memory, f"speaker.{index}")
        x = self.output(self.expand(self.norm(x)).relu())
        # The gate lets a frame of silence or noise say nothing about the speaker.
        return x[..., 1:] * x[..., :1].sigmoid()

    def embed(self, log_mel: Tensor, frames: Tensor) -> Tensor:
        """Embed references whose last `frames` [slots] frames are real. The result's RMS is 1."""
        count = log_mel.shape[1]
        real = torch.arange(count, device=frames.device) >= (count - frames)[:, None]
        total = torch.where(real[:, :, None], self(log_mel, Memory()).float(), 0.0).mean(1)
        return total / total.square().mean(1, keepdim=True).clamp(min=1e-12).sqrt()


def similarity(frames: Tensor, voice: Tensor) -> Tensor:
    """Each frame's evidence for a voice, and their cosine. [slots, frames, 2]"""
    evidence = (frames.float() * voice[:, None]).mean(2, keepdim=True)
    size = (frames.float().square().mean(2, keepdim=True) + 1e-4).sqrt()
    return torch.cat([evidence.tanh(), 3 * evidence / size], 2)
