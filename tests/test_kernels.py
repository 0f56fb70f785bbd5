"""Runs the decode kernels in Triton's interpreter against PyTorch, and compiles them for GPUs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from streamtse.kernels.triton.selm_step import write_selm_step
from support import MIXTURE, REFERENCE, tiny_model

from streamtse.chunking import Chunking
from streamtse.export.parity.compare import compare
from streamtse.kernels.triton.compiler import compile_kernels
from streamtse.model.checkpoints.files import random_model
from streamtse.model.layers.sampling import sample
from streamtse.model.layers.stack import StackConfig
from streamtse.model.startse.config import PRESETS
from streamtse.runtime.backends.pytorch.backend import TorchBackend

decode = pytest.importorskip("streamtse.kernels.triton.decode")


def test_kernels_match_pytorch_as_the_ring_wraps(simulated):
    # No size is a power of two, and the cache spans several blocks.
    model = tiny_model(selm=StackConfig(36, 3, 50, 2), codebook_size=27, top_k=3)
    with torch.no_grad():  # sharp attention, so that one wrong key or distance shows
        for layer in model.selm.layers:
            layer.attention.query_key_value.weight *= 3
            layer.attention.position.weight *= 3
    backend = TorchBackend.tuned(model, Chunking(160, 0.48), torch.device("cpu"), kernels=True)
    compare(model, backend, (MIXTURE, REFERENCE[:20_000])).require_pass()
    assert simulated.calls["cuLaunchKernel"] == 6 * 3 * (3 + 2 * 6)


@given(seed=st.integers(0, 999), top_k=st.integers(1, 5), frame=st.integers(0, 3))
def test_the_sampling_kernel_draws_what_pytorch_draws(seed, top_k, frame):
    generator = torch.Generator().manual_seed(seed)
    logits, uniform = torch.randn(2, 27, generator=generator), torch.rand(4, 2, generator=generator)
    tokens, top_k, counter = torch.full((4, 2), -1), torch.tensor([top_k]), torch.tensor([frame])
    expected = tokens.clone()
    expected[frame] = sample(logits[None], uniform[None, frame], top_k, 5)[0]
    decode.sample[1,](logits, uniform, top_k, tokens, counter, 27, 32, 5, 8)
    assert torch.equal(tokens, expected)
    assert counter == frame + 1


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    return write_selm_step(random_model(PRESETS["paper"]), Chunking(560, 15), folder), folder


@pytest.mark.parametrize("gpu", ["sm70", "sm89", "sm90"])
def test_full_size_kernels_compile(full_size, gpu):
    step, folder = full_size
    for cubin, facts in compile_kernels(step, gpu, folder).compiled.items():
        image = (folder / cubin).read_bytes()
        assert image[:4] == b"\x7fELF"
        assert f"sm_{gpu[2:]}".encode() in image
        assert facts["parameters"] == len(step.sources[cubin]["pointers"]) + 2
        assert facts["shared_bytes"] <= 48 * 1024  # more would need an opt-in at launch
