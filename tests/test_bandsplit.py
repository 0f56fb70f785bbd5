"""The starter's family streams as its whole-sequence forward does, on every target."""

import numpy as np
import pytest
import torch
from support import MIXTURE, REFERENCE, VOICE, export, worst_errors

from streamtse import Extractor
from streamtse.bench.torch_backend import TorchBackend
from streamtse.chunking import Chunking
from streamtse.export.parity.compare import compare
from streamtse.model.checkpoints.files import load_model
from streamtse.model.families import steps_for

TINY = "bandsplit-tiny-random"


@pytest.mark.parametrize("chunk_ms", [80, 160, 560, 4_000])
def test_cached_steps_equal_the_whole_sequence_forward(chunk_ms):
    model = load_model(TINY)
    backend = TorchBackend(steps_for(model, model.config.chunking(chunk_ms)))
    assert compare(model, backend, (MIXTURE, REFERENCE)).passed


@torch.no_grad()
def test_no_output_depends_on_a_later_chunk():
    model, chunking = load_model(TINY), Chunking(160, 1)
    mixture, voice = torch.tensor(MIXTURE[None, : 4 * chunking.samples]), torch.ones(1, 16)
    changed = torch.cat([mixture[:, : 2 * chunking.samples], mixture[:, : 2 * chunking.samples]], 1)
    same = (model(mixture, voice, chunking) == model(changed, voice, chunking))[0]
    assert same[: 2 * chunking.samples].all() and not same[2 * chunking.samples :].all()


@torch.no_grad()
def test_training_and_inference_compute_the_same_transforms():
    model, voice = load_model(TINY), torch.ones(1, 16)
    mixture = torch.tensor(MIXTURE[None, :17_920])
    outputs = (model.train(mode)(mixture, voice, Chunking(560, 1)) for mode in (True, False))
    torch.testing.assert_close(*outputs, atol=1e-5, rtol=0)


def test_streams_in_a_batch_do_not_hear_each_other(bundle):
    folder = bundle(TINY, 160, "fp32", "--max-streams", 2)
    assert max(worst_errors(folder).values()) < 1e-4
    extractor, inputs = Extractor(folder), (MIXTURE[:25_600], MIXTURE[25_600:51_200])
    alone = [extractor.extract(x, VOICE) for x in inputs]
    streams, outputs = [extractor.open(VOICE) for _ in inputs], [[], []]
    for start in range(0, 25_600, 3_200):
        for stream, heard, output in zip(streams, inputs, outputs, strict=True):
            output.append(stream.push(heard[start : start + 3_200]))
    for stream, output, expected in zip(streams, outputs, alone, strict=True):
        np.testing.assert_array_equal(np.concatenate([*output, stream.flush()]), expected)


def test_an_export_says_that_context_does_not_change_its_memory(tmp_path):
    result = export("--model", TINY, "--context", 1, "--gpu", "none", "-o", tmp_path / "bundle")
    assert result.exit_code == 0
    assert "--context sets only how long its parity check runs" in result.stderr
