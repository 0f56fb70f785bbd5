"""The CPU's fused kernels, on tiny models. `paper-random`'s own parity test runs them too."""

import io
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import torch
from forking import needs_fork, run_forking_program
from hypothesis import given
from hypothesis import strategies as st
from support import (
    LAURA,
    MIXTURE,
    REFERENCE,
    ROOT,
    VOICE,
    relative_error,
    watching,
    worst_errors,
)

from streamtse import BackendError, Extractor, Voice
from streamtse.export.parity.source import source_model
from streamtse.kernels.cpu import HEADER_BYTES, TILE, tiles_for
from streamtse.kernels.cpu.arithmetic import exp, matrix_at, product, quantise
from streamtse.kernels.cpu.primitives import OPTIONS, at, view
from streamtse.kernels.cpu.weights import WeightsWriter
from streamtse.model.layers.sampling import sample
from streamtse.model.layers.stack import StackConfig

# Widths that fill no tile, an odd head, a head of two tiles, and a ring longer than one tile.
UNEVEN = {
    "encoder": StackConfig(18, 2, 33, 1),
    "selm": StackConfig(72, 3, 100, 2),
    "arlm": StackConfig(70, 1, 32, 2),
}
KINDS = {
    "startse": ((160, "int8", "--context", 0.5), {}),
    "batched": ((160, "int8", "--context", 0.5, "--max-streams", 3), {}),
    "offline": ((None, "int8", "--context", 2), LAURA),
    "codec": ((160, "int8", "--max-streams", 2), {"encoder": StackConfig(16, 2, 32, 1, 3)}),
    "windows": ((560, "int8"), LAURA),
}


@pytest.fixture
def fused(bundle, all_fused, all_threads):
    def make(kind):
        if kind == "gentse":
            return bundle("gentse-tiny-random", None, "int8")
        return bundle(None, *KINDS[kind][0], **UNEVEN | KINDS[kind][1])

    return make


@pytest.mark.parametrize("kind", ["startse", "offline", "windows", "gentse", "codec"])
def test_kernels_match_pytorch_and_any_number_of_threads_agree(fused, kind):
    folder = fused(kind)
    assert max(worst_errors(folder).values()) <= 2e-2
    one, three = (Extractor(folder, threads=threads) for threads in (1, 3))
    assert "fused kernels" in three.backend.description
    three.backend.partitioned._sessions = (
        one.backend.partitioned._sessions
    )  # only the kernels' may differ
    three.backend.sessions = one.backend.sessions
    np.testing.assert_array_equal(*(x.extract(MIXTURE[:9_000], VOICE) for x in (one, three)))


def test_streams_in_a_batch_get_what_they_would_alone(fused):
    extractor = Extractor(fused("batched"), threads=1)
    voices = [Voice(REFERENCE[:length]) for length in (17_000, 20_000, 40_000)]
    jobs = [(MIXTURE[9_000 * i :][: 30_000 - 5_000 * i], x) for i, x in enumerate(voices)]
    alone, sizes = [extractor.extract(*job) for job in jobs], set()
    decode = extractor.backend.partitioned.kernels.decode
    extractor.backend.partitioned.kernels.decode = lambda *x: (sizes.add(len(x[1])), decode(*x))
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda job: extractor.extract(*job), jobs * 4))
    assert max(sizes) > 1
    for found, expected in zip(together, alone * 4, strict=True):
        np.testing.assert_array_equal(found, expected)


def test_the_decode_loop_samples_as_the_model_does_whether_steps_run_together_or_singly(fused):
    extractor, seen = Extractor(fused("startse"), threads=1), {}
    backend = extractor.backend
    for name in ("logits", "uniform", "tokens"):
        backend = watching(backend, "selm_step", name, seen.setdefault(name, []))
    singly = Extractor.from_backend(backend).extract(MIXTURE, VOICE)
    np.testing.assert_array_equal(singly, extractor.extract(MIXTURE, VOICE))
    for step, (logits, uniform, tokens) in enumerate(zip(*seen.values(), strict=True)):
        frame = 1 + step % 3
        drawn = sample(
            torch.tensor(logits), torch.tensor(uniform[:, frame, None]), torch.tensor([4]), 4
        )
        np.testing.assert_array_equal(drawn[:, 0], tokens[:, frame])


def test_the_end_token_is_drawn_only_as_published(fused):
    extractor = Extractor(fused("offline"), threads=1)
    logits = extractor.backend.manifest.fused.stacks["selm"]["vocabulary"]["logits"]
    floats = extractor.backend.partitioned.kernels.memory[logits + HEADER_BYTES :].view(np.float32)
    floats[2 * TILE + 32] = 50  # the bias of the first book's end
    assert len(extractor.extract_as_published(MIXTURE[:9_000], REFERENCE[:30_000])) == 640
    assert extractor.extract(MIXTURE[:9_000], VOICE)[-640:].any()


@pytest.mark.parametrize(
    ("kind", "stack"),
    [("startse", "selm"), ("offline", "selm"), ("windows", "selm"), ("gentse", "semantic")],
)
def test_tokens_do_not_hide_a_nan(fused, kind, stack):
    extractor = Extractor(fused(kind), threads=1)
    norm = extractor.backend.manifest.fused.stacks[stack]["shape"]["output_norm"]
    extractor.backend.partitioned.kernels.memory[norm:].view(np.float32)[0] = np.nan
    with pytest.raises(BackendError, match="NaN"):
        extractor.extract(MIXTURE[:9_000], VOICE)


@needs_fork
@pytest.mark.parametrize("kind", ["startse", "windows"])
def test_a_forked_process_gets_workers_of_its_own(fused, kind):
    assert "streamtse-kernel_0" in run_forking_program(fused(kind))


@pytest.mark.parametrize("frames", [1, 2, 3, 4, 61])
def test_the_codec_matches_at_any_length_and_spreads_a_nan(fused, frames):
    backend = Extractor(fused("offline"), threads=2).backend
    latents = np.random.default_rng(frames).normal(3, 1, (1, frames, 16)).astype(np.float32)
    with torch.no_grad():
        expected = source_model(backend.manifest).codec.decoder(torch.tensor(latents)).numpy()
    assert relative_error(backend.partitioned.kernels.seanet({}, latents), expected) < 5e-3
    latents[0, -1, -1] = np.nan
    assert np.isnan(backend.partitioned.kernels.seanet({}, latents)).all()


@numba.njit(**OPTIONS)
def times(x, memory, quantised, scales, out):
    matrix, activations = matrix_at(view(memory, np.int8), 0), view(quantised, np.int16)
    (rows, inputs), columns = x.shape, out.shape[1]
    for row in range(rows):
        floats = view(x[row], np.float32)
        scales[row] = quantise(floats, inputs, matrix.limit, at(activations, row * inputs))
    factors, result = view(scales, np.float32), view(out, np.float32)
    product(activations, inputs, factors, rows, matrix, 0, columns // TILE, result, columns)


def product_error(x, layer, int16):
    WeightsWriter(file := io.BytesIO(), {layer} if int16 else set())._linear(layer)
    out = np.zeros((len(x), tiles_for(layer.out_features) * TILE), np.float32)
    memory = np.frombuffer(file.getvalue(), np.uint8)
    times(x.numpy(), memory, np.zeros(x.numel() + 1, np.int16), np.zeros(len(x), "f4"), out)
    return relative_error(out[:, : layer.out_features], layer(x).detach().numpy())


@given(st.integers(1, 14), st.integers(1, 300), st.integers(20, 200), st.booleans())
def test_the_product_equals_pytorchs_at_any_size(rows, inputs, outputs, int16):
    torch.manual_seed(inputs)
    error = product_error(torch.randn(rows, inputs), torch.nn.Linear(inputs, outputs), int16)
    assert error < (1e-3 if int16 else 1e-2)


@pytest.mark.parametrize("int16", [False, True])
def test_the_largest_sums_do_not_overflow(int16):
    layer = torch.nn.Linear(8_192, 3)
    torch.nn.init.ones_(layer.weight)
    assert product_error(-torch.ones(2, 8_192), layer, int16) < 1e-3


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the features are x86's")
def test_the_product_is_right_with_avx2_and_portable_vectors_too():
    program = """
import numba, numpy as np
from numba.core.codegen import JITCPUCodegen
from streamtse.kernels.cpu.tile import tile_product
from streamtse.kernels.cpu.primitives import view

def run(rows, x, weights, width, ones, out):
    x, ones, out = view(x, np.int16), view(ones, np.float32), view(out, np.float32)
    weights = view(weights, np.int8)
    tile_product(rows, x, 10, ones, weights, width, 5, weights, 0, ones, ones, 0, out, 64)

has_avx2 = "+avx2" in JITCPUCodegen._get_host_cpu_features(None)
for features in ("", "+avx2" if has_avx2 else ""):
    JITCPUCodegen.magic_tuple = lambda _: ("", "", features)
    compiled, random = numba.njit(run), np.random.default_rng(0)
    for rows, kind in [(rows, kind) for rows in range(1, 7) for kind in ("i1", "i2")]:
        x, w = random.integers(-999, 999, (rows, 10)), random.integers(-127, 127, (10, 64))
        weights = w.reshape(5, 2, 64).swapaxes(1, 2).astype(kind).ravel().view("u1")
        out = np.zeros((rows, 64), "f4")
        compiled(rows, x.astype("i2"), weights, int(kind[1]), np.ones(64, "f4"), out)
        assert (out == x @ w + 1).all()
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_exp_is_within_its_stated_error():
    x = np.linspace(-60, 60, 100_001, dtype=np.float32)
    found = numba.vectorize(["f4(f4)"])(lambda x: exp(x))(x)
    np.testing.assert_allclose(found, np.exp(x.astype(np.float64)), rtol=1e-5)
