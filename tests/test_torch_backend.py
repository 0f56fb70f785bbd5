"""Bundles for `--backend torch`, run on the CPU. test_gpu.py has their CUDA graphs and kernels."""

import dataclasses
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from support import LAURA, MIXTURE, VOICE, assert_refused, cli, export, relative_error, tiny_model
from test_startse_mimi import MODELS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from streamtse import BackendError, Extractor
from streamtse.calibration.audit import quantisable_layers
from streamtse.calibration.plan import Plan
from streamtse.chunking import Chunking
from streamtse.export import kernel_choice
from streamtse.export.target import local_device
from streamtse.runtime.backends.pytorch.loading import backend_for, load, manifest_for
from streamtse.runtime.backends.pytorch.workspace import TorchWorkspace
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


def test_kernels_that_are_wrong_only_in_a_batch_are_not_used(for_torch, monkeypatch):
    run = TorchWorkspace.run

    def wrong_in_a_batch(workspace, graphs, slots=range(1)):
        run(workspace, graphs, slots)
        if "arlm" in graphs and len(slots) > 1:
            workspace.write("latents", -workspace.read("latents"))

    def on_the_cpu(folder, manifest, index, threads):
        return load(folder, manifest, None)

    entry = dataclasses.replace(kernel_choice.ENTRY, load=on_the_cpu)
    monkeypatch.setattr(kernel_choice, "ENTRY", entry)
    monkeypatch.setattr(kernel_choice, "chunk_ms", lambda x: 9 - len(x.manifest.kernel_parts))
    manifest = read_manifest(for_torch)
    assert kernel_choice._try(for_torch, manifest, 0)[0] == manifest.kernel_parts
    monkeypatch.setattr(TorchWorkspace, "run", wrong_in_a_batch)
    assert "disagree" in kernel_choice._try(for_torch, manifest, 0)[1]


class NothingOnTheHost(TorchDispatchMode):
    """The meta device stands in for a card. It also refuses to give the host a value."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = (x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor))
        assert all(x.is_meta for x in tensors), operator
        return result


@pytest.mark.parametrize(
    "make",
    [tiny_model, MODELS["on the filter"], partial(tiny_model, **LAURA)],
    ids=["startse", "mimi", "lauratse"],
)
def test_no_graph_uses_the_host_as_a_capture_forbids_that(make):
    model = make()
    plan = Plan(formats=dict.fromkeys(quantisable_layers(model), "fp16"))
    manifest = manifest_for(model, Chunking(240, 0.48), plan, 1)
    backend = backend_for(model, manifest, torch.device("meta"))
    for graphs in (manifest.programs["enroll"], manifest.stream_graphs):
        workspace = backend.workspace(graphs)
        workspace.resize(**manifest.sizes_at(1))
        with NothingOnTheHost():
            workspace.run(graphs)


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
