"""Bundles for `--backend torch`, run on the CPU. test_gpu.py has their CUDA graphs and kernels."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import MIXTURE, VOICE, assert_refused, cli, export, relative_error

from streamtse import BackendError, Extractor
from streamtse.export.target import local_device
from streamtse.runtime.manifest import read_manifest


@pytest.fixture
def for_torch(bundle):
    options = ("--context", 0.32, "--backend", "torch", "--gpu", "sm90", "--max-streams", 3)
    return bundle("tiny-random", 160, "fp16", *options)


def test_it_verifies_like_any_other(for_torch):
    result = cli("verify", for_torch, "--device", "cpu")
    assert result.exit_code == 0, result.output
    assert "PyTorch" in result.stdout.splitlines()[1].partition(": ")[2]


def test_batched_streams_equal_their_solo_runs(for_torch):
    extractor = Extractor(for_torch, "cpu")

    def run(shift):
        return extractor.extract(np.roll(MIXTURE, 999 * shift)[:8000], VOICE, top_k=1)

    with ThreadPoolExecutor(3) as pool:
        for shift, together in enumerate(list(pool.map(run, range(3)))):
            assert relative_error(together, run(shift)) <= 1e-2


@pytest.mark.skipif(local_device() is not None, reason="this machine has a GPU")
def test_it_never_falls_back_to_the_cpu(for_torch):
    with pytest.raises(BackendError, match="No NVIDIA driver"):
        Extractor(for_torch)


@pytest.mark.skipif(local_device() is not None, reason="this machine has a GPU")
def test_it_moves_to_another_card_with_its_kernels_untried(for_torch, tmp_path):
    copy = shutil.copytree(for_torch, tmp_path / "copy")
    assert "has not been run" in cli("build-engines", copy, "--gpu", "sm70").stdout
    manifest = read_manifest(copy)
    assert (manifest.backend, manifest.gpu, manifest.kernels_chosen_on) == ("torch", "sm70", None)
    assert manifest.kernel_parts == ["encoder", "selm", "arlm", "codec.decoder"]


def test_what_it_cannot_do_is_refused(for_torch, monkeypatch, tmp_path):
    options = ("--backend", "torch", "-o", tmp_path / "bundle")
    assert_refused(export(*options, "--gpu", "none"), "Name a GPU")
    assert_refused(export(*options, "--gpu", "sm90", "--precision", "int8"), "needs TensorRT")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(BackendError, match="runs on PyTorch"):
        Extractor(for_torch, "cpu")
