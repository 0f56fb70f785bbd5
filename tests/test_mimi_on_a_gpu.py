"""The models on Mimi with Triton's kernels, in its interpreter."""

import numpy as np
import pytest
from support import MIXTURE, VOICE, relative_error
from test_kernels import FEW_BLOCKS, in_fp16, in_fp32, interpreted, sharpened
from test_startse_mimi import MODELS

from streamtse import Extractor
from streamtse.chunking import Chunking
from streamtse.kernels.triton.launcher import Launcher

TRANSFORMERS = [f"codec.mimi.{half}.transformer" for half in ("encoder", "decoder")]


@interpreted
@pytest.mark.parametrize("kind", ["on the filter", "from log-mel"])
def test_kernels_match_pytorch_past_mimis_window(kind):
    model, chunking = sharpened(MODELS[kind]()), Chunking(240, 0.48)
    backends = in_fp16(model, chunking, 1, Launcher("sm90", FEW_BLOCKS)), in_fp32(model, chunking)
    assert set(TRANSFORMERS[1:]) <= set(backends[0].manifest.kernel_parts)
    outputs = []
    for backend in backends:
        with Extractor.from_backend(backend).open(VOICE, top_k=1) as stream:
            outputs.append(stream.push(MIXTURE[: 4 * chunking.samples]))
    assert np.any(outputs[1])
    assert relative_error(*outputs) < 1e-2
