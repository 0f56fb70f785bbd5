"""Mimi as a codec: against `transformers` on Kyutai's weights, and its kernels on a tiny one."""

import io

import huggingface_hub
import numpy as np
import pytest
import soxr
import torch
import transformers
from support import WOMAN, assert_refused, export, relative_error

from streamtse.kernels.cpu import rotary_cache_rows
from streamtse.kernels.cpu.mimi_convolutions import convolve
from streamtse.kernels.cpu.mimi_transformer import transform
from streamtse.kernels.cpu.thread_pool import KernelThreadPool
from streamtse.kernels.cpu.weights import WeightsWriter
from streamtse.model.codecs.mimi.network import MIMI_HOP, MIMI_RATE, RELEASED, SIZES
from streamtse.model.codecs.mimi.past import Past
from streamtse.model.codecs.mimi.resampler import RESAMPLER_DELAY, Resampler
from streamtse.model.codecs.mimi.weights import FOLDER_VARIABLE, REPOSITORY, REVISION, frozen_mimi

TINY = frozen_mimi(SIZES["mimi-tiny"])


def streamed(half, pieces, frames):
    """Run a part of Mimi on each piece in turn, from a state of zeros."""
    state = {name: torch.zeros(1, *shape) for name, shape in half.state_shapes().items()}
    state |= {name: torch.zeros(x.shape) for name, x in half.caches(1, frames).items()}
    outputs = []
    for piece in pieces:
        outputs.append(half(piece, past := Past(state)))
        state |= past.updates
    return torch.cat(outputs, 1)


@torch.no_grad()
def test_chunk_by_chunk_it_equals_transformers_past_its_attention_window(hub):
    ours, frames = frozen_mimi(), 7
    theirs = transformers.MimiModel.from_pretrained(REPOSITORY, revision=REVISION)
    samples = np.resize(soxr.resample(WOMAN, 16_000, MIMI_RATE), 20 * frames * MIMI_HOP)
    samples = torch.tensor(samples[None])
    assert 2 * samples.shape[1] // MIMI_HOP > RELEASED.window + 2 * frames

    quantiser, encoded = theirs.quantizer, theirs.encoder(samples[None]).latents
    books = (
        quantiser.semantic_residual_vector_quantizer,
        quantiser.acoustic_residual_vector_quantizer,
    )
    halves = [book.input_proj(encoded) for book in books]
    latents = streamed(ours.encoder, samples.split(frames * MIMI_HOP, 1), frames)
    torch.testing.assert_close(latents, torch.cat(halves, 1).mT, atol=1e-4, rtol=0)
    assert torch.equal(
        ours.codebooks.quantise(latents), quantiser.encode(encoded, 2).permute(1, 2, 0)
    )

    decoded = theirs.decoder(sum(x.output_proj(y) for x, y in zip(books, halves, strict=True)))
    found = streamed(ours.decoder, latents.split(frames, 1), frames)
    torch.testing.assert_close(found, decoded.audio_values[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("frames", [1, 2, 6])
def test_a_long_stream_equals_the_whole_signal_with_a_bounded_cache(frames):
    samples = torch.randn(1, 36 * MIMI_HOP, generator=torch.Generator().manual_seed(frames))
    latents = TINY.encoder(samples, Past())
    found = streamed(TINY.encoder, samples.split(frames * MIMI_HOP, 1), frames)
    torch.testing.assert_close(found, latents, atol=1e-5, rtol=0)
    found = streamed(TINY.decoder, latents.split(frames, 1), frames)
    torch.testing.assert_close(found, TINY.decoder(latents, Past()), atol=1e-5, rtol=0)


@pytest.mark.parametrize("hertz", [100, 3_000, 7_000])
def test_resampling_there_and_back_only_delays(hertz):
    tone = torch.sin(torch.arange(1_280) * (2 * torch.pi * hertz / 16_000))[None]
    up, down = Resampler("up", 16_000, MIMI_RATE), Resampler("down", MIMI_RATE, 16_000)
    found = down(up(tone, Past()), Past())[:, 2 * RESAMPLER_DELAY :]
    torch.testing.assert_close(found[:, 64:], tone[:, 64 : found.shape[1]], atol=5e-3, rtol=0)


def written(part):
    """A part's weights in INT16, as the kernels read them, and its table."""
    file = io.BytesIO()
    table = WeightsWriter(file, set(part.modules())).mimi(part)
    return np.frombuffer(file.getbuffer(), np.uint8), np.array(table)


@pytest.mark.parametrize("half", [TINY.encoder, TINY.decoder])
def test_the_convolutions_kernel_matches_pytorch_on_any_number_of_threads(half):
    torch.manual_seed(0)
    part, results = half.convolutions, []
    x = torch.randn(1, *((6 * MIMI_HOP, 1) if half is TINY.encoder else (12, half.width)))
    for pool in map(KernelThreadPool, (1, 3)):
        weights, history = written(part), np.zeros(part.history_size, np.float32)
        pieces = [convolve(pool, *weights, history, piece.numpy()) for piece in x[0].chunk(6)]
        results.append(np.concatenate(pieces))
    np.testing.assert_array_equal(*results)
    assert relative_error(results[0], part(x, Past())[0].numpy()) < 1e-3


def test_the_transformers_kernel_matches_pytorch_as_its_ring_wraps(monkeypatch):
    torch.manual_seed(0)
    part, pool = TINY.encoder.transformer, KernelThreadPool(2)
    x, weights = torch.randn(1, 40, part.config.width), written(part)
    rows = rotary_cache_rows(part.layout(4).capacity)
    caches = np.zeros((part.config.layers, part.config.heads, 2, part.head_width, rows), np.float32)

    def run_layers(x, rotation, mask, start, past):
        inputs = (y.contiguous().numpy() for y in (x[0], rotation[0], mask[0, 0]))
        return torch.tensor(transform(pool, *weights, caches, *inputs, int(start))[None])

    monkeypatch.setattr(part, "run_layers", run_layers)
    found = streamed(part, x.split(4, 1), 4)
    assert relative_error(found.numpy(), part(x, Past()).numpy()) < 1e-3


def test_with_no_network_the_error_says_what_to_fetch(monkeypatch, tmp_path):
    monkeypatch.delenv(FOLDER_VARIABLE, raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    result = export("--model", "paper-mimi-random", "--gpu", "none", "-o", tmp_path / "bundle")
    assert_refused(result, "Cannot download", REPOSITORY, "model.safetensors", FOLDER_VARIABLE)


@pytest.mark.parametrize("content", [None, b"not weights"])
def test_a_folder_without_mimis_weights_is_refused(monkeypatch, tmp_path, content):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    if content:
        (tmp_path / "model.safetensors").write_bytes(content)
    result = export("--model", "paper-mimi-random", "--gpu", "none", "-o", tmp_path / "bundle")
    assert_refused(result, str(tmp_path), "is not Mimi's weights", REPOSITORY)
