"""The CPU's fused SELM step, on tiny models. `paper-random`'s own parity test runs it too."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import LAURA, MIXTURE, REFERENCE, VOICE, relative_error, watching, worst_errors

from streamtse import Extractor
from streamtse.model.config import StackConfig
from streamtse.model.sampling import sample
from streamtse.runtime.fused.primitives import product

# Heads that divide neither the feed-forward nor the logits, and a ring longer than one tile.
UNEVEN = {"selm": StackConfig(72, 3, 100, 2)}


@pytest.fixture
def fused(bundle, monkeypatch):
    monkeypatch.setattr("streamtse.kernels.cpu_step.MIN_WEIGHTS", 0)
    return {
        "startse": lambda: bundle(None, 160, "int8", "--context", 0.5, **UNEVEN),
        "lauratse": lambda: bundle(None, None, "int8", "--context", 2, **LAURA, **UNEVEN),
    }


@pytest.mark.parametrize("family", ["startse", "lauratse"])
def test_it_matches_pytorch_and_any_number_of_threads_agree(fused, family):
    folder = fused[family]()
    assert max(worst_errors(folder).values()) <= 5e-2
    one, three = (Extractor(folder, threads=threads) for threads in (1, 3))
    assert "fused step" in three.backend.description
    three.backend.sessions = one.backend.sessions  # so that only the kernel's threads differ
    np.testing.assert_array_equal(*(x.extract(MIXTURE[:30_000], VOICE) for x in (one, three)))


def test_it_draws_as_the_model_does_whether_steps_run_together_or_singly(fused):
    extractor, seen = Extractor(fused["startse"](), threads=1), {}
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
    extractor = Extractor(fused["lauratse"](), threads=1)
    weights = extractor.backend.fused._weights
    weights.logits_affine[1, 1, 32 - weights.logits_affine.shape[2]] = 50  # the first book's end
    assert len(extractor.extract_as_published(MIXTURE[:9_000], REFERENCE[:30_000])) == 640
    assert extractor.extract(MIXTURE[:9_000], VOICE)[-640:].any()


@given(rows=st.integers(0, 70), columns=st.integers(1, 200), dtype=st.sampled_from(["i1", "f4"]))
def test_the_product_equals_numpys_at_any_size(rows, columns, dtype):
    random = np.random.default_rng(rows)
    x, y = random.normal(size=rows + 1).astype("f4"), np.full(columns + 1, 7, "f4")
    matrix = random.integers(-127, 128, (rows + 1, columns)).astype(dtype)
    product(x, matrix, y[:-1])
    assert relative_error(y[:-1], x @ matrix) < 1e-5
    assert y[-1] == 7
