"""The parity tests on a real card: `pytest -m gpu`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import LAURA, MIXTURE, REFERENCE, ROOT, VOICE, relative_error, tiny_model, worst_errors

from streamtse import Extractor
from streamtse.bench.baselines import torch_runs_on
from streamtse.runtime.backends.pytorch.backend import TorchBackend
from streamtse.chunking import Chunking
from streamtse.export.parity.compare import compare
from streamtse.export.target import local_device
from streamtse.export.tensorrt.engine_builder import can_build_for
from streamtse.model.families import steps_for
from streamtse.runtime.backends.cuda.onnx_runner import has_cuda_provider

CARD = local_device()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(CARD is None, reason="needs an NVIDIA GPU")]
needs_cuda_torch = pytest.mark.skipif(
    not (CARD and torch_runs_on(CARD)), reason="needs torch for CUDA"
)


@pytest.fixture(params=["tensorrt", "onnx"])
def on_card(request, bundle):
    has_tensorrt = can_build_for(CARD.architecture)
    if not (has_tensorrt if request.param == "tensorrt" else has_cuda_provider()):
        pytest.skip(
            f"the GPU library of the {request.param} backend is absent, or is not for this card"
        )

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


@needs_cuda_torch
@pytest.mark.parametrize("mode", ["eager", "CUDA graphs", "kernels"])
def test_pytorch_backends_match_the_whole_sequence(mode, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    chunking, device = Chunking(160, 0.5), torch.device("cuda", 0)
    if mode == "eager":
        backend = TorchBackend(steps_for(tiny_model().to(device), chunking))
    else:
        backend = TorchBackend.tuned(tiny_model(), chunking, device, kernels=mode == "kernels")
    compare(tiny_model(), backend, (MIXTURE, REFERENCE)).require_pass()
