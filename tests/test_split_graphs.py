"""Kernels in place of the stacks of a TensorRT bundle, on the simulated card."""

import dataclasses
import shutil

import numpy as np
import pytest
from support import MIXTURE, VOICE, relative_error

from streamtse import Extractor
from streamtse.export import kernel_choice
from streamtse.export.parity.report import Report, Row
from streamtse.export.target import Target, local_device
from streamtse.export.tensorrt.gpu_build import build_for
from streamtse.runtime.backends.cuda.device import Device
from streamtse.runtime.manifest import read_manifest

pytestmark = pytest.mark.skipif(local_device() is not None, reason="the GPU tests cover this here")
PARTS = ["arlm", "codec.decoder", "encoder", "selm"]
SHORT = MIXTURE[:2560]


def built_on_the_card(bundle, tmp_path):
    folder = shutil.copytree(bundle, tmp_path / "bundle")
    manifest = read_manifest(folder)
    return folder, build_for(folder, manifest, Target(manifest.backend, "sm89", "fp16"))


@pytest.fixture
def built(engines, simulated, tmp_path):
    return built_on_the_card(engines, tmp_path)


def use(folder, manifest, parts):
    dataclasses.replace(manifest, kernel_parts=parts, kernels_chosen_on="Simulated GPU").write(
        folder
    )


def test_split_graphs_give_what_whole_ones_give_in_one_replay(built, simulated, monkeypatch):
    folder, manifest = built
    assert manifest.kernel_parts == PARTS
    stacks = ["arlm", "encoder", "selm"]  # the interpreter would take minutes over the codec
    use(folder, manifest, stacks)
    with monkeypatch.context() as patch:  # warming up would take most of the test's time
        patch.setattr("simulated.driver.interpret", lambda *_: None)
        extractor = Extractor(folder)
    assert "with kernels for arlm, encoder, selm" in extractor.backend.description
    with extractor.open(VOICE, top_k=1) as stream:
        simulated.calls.clear()
        found = np.concatenate([stream.push(SHORT), stream.push(SHORT)])
    assert (simulated.calls["cuGraphLaunch"], simulated.calls["cuLaunchKernelEx"]) == (2, 0)
    with Extractor(folder, "cpu", 1).open(VOICE, top_k=1) as stream:
        expected = np.concatenate([stream.push(SHORT), stream.push(SHORT)])
    assert relative_error(found, expected) < 1e-2


def test_kernels_run_the_decode_steps_of_a_model_with_dynamic_axes(
    laura_for_gpu, simulated_onnx_gpu, tmp_path
):
    folder, manifest = built_on_the_card(laura_for_gpu, tmp_path)
    assert list(manifest.gpu_kernels.graphs) == ["selm_step"]
    use(folder, manifest, manifest.kernel_parts)
    found = Extractor(folder).extract(SHORT, VOICE, top_k=1)
    assert simulated_onnx_gpu.calls["cuLaunchKernelEx"]
    assert relative_error(found, Extractor(folder, "cpu", 1).extract(SHORT, VOICE, top_k=1)) < 1e-2


@pytest.mark.parametrize(
    ("saved_ms", "error", "verdict", "chosen"),
    [
        ({"selm": 2, "arlm": 1}, 0, "used for arlm, selm. A chunk takes 7.00 ms", ["arlm", "selm"]),
        ({}, 0, "not used. A chunk", []),
        ({"selm": 2}, 1, "disagree", []),
        ({"selm": 2}, RuntimeError("illegal address"), "cannot run here. illegal address", []),
    ],
)
def test_each_stacks_kernels_are_kept_only_if_right_and_faster(
    built, simulated, monkeypatch, saved_ms, error, verdict, chosen
):
    def check(backend, folder):
        if isinstance(error, Exception):
            raise error
        return Report("fp16", "", [Row("logits", [error], 0.01)])

    def chunk_ms(backend):
        return 10 - sum(saved_ms.get(part, -1) for part in backend.manifest.kernel_parts)

    (folder, manifest), said = built, []
    monkeypatch.setattr("simulated.driver.interpret", lambda *_: None)
    monkeypatch.setattr(kernel_choice, "check_against_saved", check)
    monkeypatch.setattr(kernel_choice, "chunk_ms", chunk_ms)
    kernel_choice.choose_kernels(folder, manifest, Device(0), said.append)
    assert verdict in said[0]
    description = Extractor(folder).backend.description
    assert (
        f"kernels for {', '.join(chosen)}," in description
        if chosen
        else "kernels" not in description
    )
    simulated.card = "Another sm89 card"
    assert "kernels" not in Extractor(folder).backend.description
    if isinstance(error, Exception):
        error.__traceback__ = None  # which holds a backend


def test_launches_that_were_planned_for_other_kernels_are_not_compiled(
    engines, simulated, tmp_path, monkeypatch
):
    monkeypatch.setattr("streamtse.export.tensorrt.gpu_build.source_hash", lambda: "a later one")
    folder, manifest = built_on_the_card(engines, tmp_path)
    assert not (manifest.kernel_parts or list(folder.glob("*.cubin")))
    assert Extractor(folder).extract(SHORT, VOICE).any()
