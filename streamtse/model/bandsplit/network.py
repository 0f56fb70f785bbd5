"""The band-split network. One forward serves a whole sequence and a stream's chunk alike."""

from collections.abc import Mapping
from itertools import product

import torch
from torch import Tensor, nn

from streamtse.chunking import MEL_HOP, Chunking, Offline
from streamtse.model.bandsplit.bands import (
    BANDS,
    BandEncoder,
    FilterHead,
    apply_filter,
    band_features,
)
from streamtse.model.bandsplit.blocks import Block
from streamtse.model.bandsplit.config import BandSplitConfig
from streamtse.model.bandsplit.memory import Memory
from streamtse.model.bandsplit.speaker import SpeakerEncoder, history_frames, similarity
from streamtse.model.base import Expected, Model, RandomTokens
from streamtse.model.layers.features import (
    LEVEL_FLOOR_DB,
    MEL_BANDS,
    Features,
    Synthesis,
    after_silence,
    full_precision,
)


class Separator(nn.Module):
    """Predicts the filter that keeps one voice."""

    def __init__(self, config: BandSplitConfig) -> None:
        super().__init__()
        self.bands = BandEncoder(config.band_width)
        self.input = nn.Linear(MEL_BANDS + config.dimension, config.full_width)
        self.from_similarity = nn.Linear(2, config.full_width)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.blocks))
        self.norm = nn.LayerNorm(config.band_width)
        self.head = FilterHead(config.band_width)

    def forward(
        self,
        bands: tuple[Tensor, Tensor],
        log_mel: Tensor,
        speaker_frames: Tensor,
        voice: Tensor,
        memory: Memory,
    ) -> tuple[Tensor, Tensor]:
        full = self.input(torch.cat([log_mel, (speaker_frames * voice[:, None]).tanh()], 2))
        full = full + self.from_similarity(similarity(speaker_frames, voice))
        grid = self.bands(*bands)
        for index, block in enumerate(self.layers):
            grid, full = block(grid, full, voice, memory, f"separator.{index}")
        return self.head(self.norm(grid))


class BandSplit(Model):
    """Extracts a voice by filtering the mixture. It has no tokens and no codec."""

    config: BandSplitConfig

    def __init__(self, config: BandSplitConfig) -> None:
        super().__init__(config)
        self.features = Features(config.mel_centre_db, config.mel_unit_db)
        self.speaker = SpeakerEncoder(config)
        self.separator = Separator(config)
        self.synthesis = Synthesis()

    def enroll(self, reference: Tensor, frames: Tensor) -> Tensor:
        """Embed references [slots, samples], padded on the left, that have `frames` real frames."""
        with full_precision(reference):
            log_mel = self.features(self.features.spectrum(after_silence(reference)))[0]
        return self.speaker.embed(log_mel, frames)

    def filtered(
        self, spectrum: Tensor, voice: Tensor, chunk_frames: int, memory: Memory
    ) -> Tensor:
        """Keep `voice` [slots, dimension] in whole chunks of `spectrum` [slots, frames, any]."""
        chunks = spectrum.reshape(-1, chunk_frames, spectrum.shape[2])
        with full_precision(spectrum):
            log_mel, levels = self.features(spectrum, memory.read("level", spectrum, 1))
            memory.updates["level"] = levels[:, -1:]
            bands = band_features(chunks, levels.reshape(-1, chunk_frames, 1) + LEVEL_FLOOR_DB)
        weights = self.separator(bands, log_mel, self.speaker(log_mel, memory), voice, memory)
        return apply_filter(chunks, *weights).reshape(spectrum.shape)

    def forward(self, mixture: Tensor, voice: Tensor, chunking: Chunking) -> Tensor:
        """Extract from whole chunks [slots, samples]. The result lags them by one hop."""
        with full_precision(mixture):
            spectrum = self.features.spectrum(after_silence(mixture))
        filtered = self.filtered(spectrum, voice, chunking.mel_frames, Memory())
        return self.synthesis(filtered)[:, :-MEL_HOP]

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each part of one stream's `Memory`."""
        config = self.config
        shapes: dict[str, tuple[int, ...]] = {"level": (1,)}
        for layer in range(config.voice_layers):
            shapes[f"speaker.{layer}"] = (history_frames(layer), config.voice_width)
        paths = {"full": (1, config.full_width), "band": (BANDS, config.band_hidden)}
        for block, path, part in product(range(config.blocks), paths, ("hidden", "cell")):
            if paths[path][1]:
                shapes[f"separator.{block}.{path}.{part}"] = paths[path]
        return shapes

    def calibration_forward(
        self, mixture: Tensor, reference: Tensor, chunking: Chunking, draw: RandomTokens
    ) -> None:
        frames = torch.full((len(mixture),), reference.shape[1] // MEL_HOP)
        self(mixture, self.enroll(reference, frames), chunking)

    def expected(
        self,
        mixture: Tensor,
        reference: Tensor,
        tokens: Mapping[str, Tensor],
        chunking: Chunking | Offline,
    ) -> Expected:
        voice = self.enroll(*self.padded_reference(reference))
        output = self(mixture, voice, chunking)
        output[:, :MEL_HOP] = 0  # from before the stream, and never emitted
        return Expected({"voice.start": voice, "output": output})
