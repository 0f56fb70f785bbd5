"""A new codec is one class and one registration. This one has its own hop, no delay, and state."""

import pytest
import torch
import torch.nn.functional as F
from support import MIXTURE, ONE_LAYER, VOICE, export, weights_file
from torch import nn
from training import train

from streamtse import Extractor
from streamtse.model.codecs.base import Codec
from streamtse.model.codecs.registry import CODECS
from streamtse.specs import CodecSpec

HOP = 1_280


class TwoFrameCodec(Codec):
    """Each frame's samples are a linear function of its latent and the one before."""

    def __init__(self, config):
        super().__init__()
        self.spec = CodecSpec("two-frame", 16_000, HOP, 0, config.codebooks, config.codebook_size)
        self.dimension = config.dimension
        self.encoder = nn.Linear(HOP, config.dimension)
        self.decoder = nn.Linear(2 * config.dimension, HOP)

    def encode(self, samples):
        return self.encoder(samples.unflatten(1, (-1, HOP)))

    def decode(self, latents, mixture, chunking):
        return self._samples(F.pad(latents, (0, 0, 1, 0)))

    def state_shapes(self, chunking):
        return {"last_latent": (1, self.dimension)}

    def step(self, latents, conditioning, state, first):
        samples = self._samples(torch.cat([state["last_latent"], latents], 1))
        return samples, {"last_latent": latents[:, -1:]}

    def _samples(self, latents):
        return self.decoder(torch.cat([latents[:, :-1], latents[:, 1:]], 2)).flatten(1)


@pytest.fixture(autouse=True)
def registered(monkeypatch, in_tmp_path):
    monkeypatch.setitem(CODECS, "two-frame", TwoFrameCodec)


def test_it_exports_passes_parity_and_streams(tmp_path):
    model = weights_file(tmp_path / "model.safetensors", codec="two-frame", **ONE_LAYER)
    result = export("--model", model, "--chunk", 240, "--precision", "fp32", "--gpu", "none")
    assert result.exit_code == 0, result.output
    extractor = Extractor("bundle")
    assert (extractor.backend.manifest.codec.hop, extractor.delay_samples) == (HOP, 0)
    with extractor.open(VOICE) as stream:
        assert [len(stream.push(MIXTURE[:3_840])) for _ in range(2)] == [3_840, 3_840]
        assert len(stream.push(MIXTURE[:100])) + len(stream.flush()) == 100


def test_it_trains():
    assert train(tables='[model]\ncodec = "two-frame"').exit_code == 0
