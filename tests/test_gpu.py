"""The parity tests on a real card: `pytest -m gpu`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import LAURA, MIXTURE, ROOT, VOICE, relative_error, worst_errors
from training import log, train

from streamtse import Extractor
from streamtse.export.availability import problem_with
from streamtse.export.target import local_device
from streamtse.runtime.backends.pytorch.cards import torch_runs_on
from streamtse.train.filter_objective import FilterObjective

CARD = local_device()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(CARD is None, reason="needs an NVIDIA GPU")]
needs_cuda_torch = pytest.mark.skipif(
    not (CARD and torch_runs_on(CARD)), reason="needs torch for CUDA"
)


@pytest.fixture(params=["tensorrt", "onnx", "torch"])
def on_card(request, bundle):
    if problem := problem_with(request.param, CARD):
        pytest.skip(problem)

    def make(precision="fp16", model="tiny-random", chunk=160, *more, context=0.5, **config):
        options = ("--context", context, "--backend", request.param, "--gpu", CARD.architecture)
        return bundle(model, chunk, precision, *options, *more, **config)

    return make


@pytest.mark.parametrize(
    ("model", "precision", "limit"),
    [("tiny-random", "fp32", 1e-4), ("tiny-random", "fp16", 1e-2), ("starter", "fp16", 1e-2)],
)
def test_bundles_match_pytorch(on_card, model, precision, limit):
    assert max(worst_errors(on_card(precision, model), "cuda").values()) <= limit


@pytest.mark.parametrize("chunk", [None, 560])
def test_lauratse_matches_pytorch(on_card, chunk):
    assert max(worst_errors(on_card(chunk=chunk, context=1.2, **LAURA), "cuda").values()) <= 1e-2


def test_gentse_matches_pytorch(on_card):
    pytest.importorskip("transformers")
    folder = on_card("fp16", "gentse-tiny-random", None, context=1.2)
    assert max(worst_errors(folder, "cuda").values()) <= 1e-2


def test_streams_share_a_card_and_packet_size_does_not_matter(on_card):
    extractor = Extractor(on_card())
    expected = extractor.extract(MIXTURE, VOICE)
    with extractor.open(VOICE) as stream, extractor.open(VOICE, seed=1) as other:
        pieces = []
        for packet in np.array_split(MIXTURE, 37):
            pieces.append(stream.push(packet))
            other.push(packet[::-1])
        np.testing.assert_array_equal(np.concatenate([*pieces, stream.flush()]), expected)


def test_batched_streams_equal_their_solo_runs(on_card):
    extractor = Extractor(on_card("fp16", "starter", 160, "--max-streams", 4))

    def run(shift):
        return extractor.extract(np.roll(MIXTURE, 999 * shift), VOICE)

    with ThreadPoolExecutor(4) as pool:
        for shift, together in enumerate(list(pool.map(run, range(4)))):
            assert relative_error(together, run(shift)) <= 1e-2


@needs_cuda_torch
def test_a_host_program_keeps_its_cuda_context(on_card):
    subprocess.run(
        [sys.executable, ROOT / "examples/inside_a_cuda_program.py", on_card()], check=True
    )


@pytest.mark.parametrize("model", ["tiny-random", "starter"])
def test_the_kernels_match_pytorch_and_are_chosen(bundle, model):
    if not torch_runs_on(CARD):
        pytest.skip("needs torch for CUDA")
    options = ("--context", 0.5, "--backend", "torch", "--gpu", CARD.architecture)
    description = Extractor(bundle(model, 160, "fp16", *options)).backend.description
    assert "with kernels for encoder, selm, arlm" in description


@needs_cuda_torch
def test_training_in_cuda_graphs_follows_eager_training(in_tmp_path, monkeypatch):
    tables = '[model]\ncodec = "envelope"\nvoice_vector = true\nreference_heads = 2'
    recipe = {"tables": tables, "steps": 12, "chunks_ms": [160, 560], "precision": "fp32"}
    assert train(output="graphs", **recipe).exit_code == 0
    monkeypatch.setattr(FilterObjective, "capturable", False)
    assert train(output="eager", **recipe).exit_code == 0
    found, expected = ([row["loss"] for row in log(name)] for name in ("graphs", "eager"))
    assert found == pytest.approx(expected, abs=0.1)
