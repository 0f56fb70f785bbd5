"""NVIDIA's Polygraphy, which shares no code with us, lints, builds and runs the graphs."""

import runpy

import pytest
from support import ROOT, assert_refused, cli

from streamtse.runtime.manifest import read_manifest

pytest.importorskip("polygraphy")


@pytest.fixture
def polygraphy(monkeypatch):
    """Run its command in this process, and return the exit status."""
    from polygraphy import config
    from polygraphy.tools import _main

    def run(*arguments):
        try:
            return _main.main(list(map(str, arguments)))
        except SystemExit as exit_:
            return exit_.code

    monkeypatch.setattr(config, "USE_TENSORRT_RTX", True)
    return run


@pytest.fixture(scope="module")
def inputs(engines, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    assert cli("save-inputs", engines, "-o", folder, "--device", "cpu").exit_code == 0
    return folder


def test_every_graph_passes_the_linter(engines, inputs, polygraphy):
    for graph in read_manifest(engines).graphs:
        model, real = engines / f"{graph}.onnx", inputs / f"{graph}.json"
        assert not polygraphy("check", "lint", model, "--load-inputs", real)


def test_every_graph_builds(volta, polygraphy, tmp_path):
    """Opset 20, as Polygraphy cannot decompose an `Attention` that no fused kernel fits."""
    for graph in read_manifest(volta).graphs:
        plan = tmp_path / f"{graph}.plan"
        build = ("--convert-to", "trt", "--compute-capabilities", 8.9, "-o", plan)
        assert not polygraphy("convert", volta / f"{graph}.onnx", *build)
        assert plan.stat().st_size


def test_the_gpu_checks_comparison_passes_only_matching_outputs(
    engines, inputs, polygraphy, tmp_path
):
    """ONNX Runtime stands in for the engine, as that needs a card."""
    comparison = runpy.run_path(ROOT / "tools/gpu_check.py")["COMPARISON"]
    saved = tmp_path / "outputs.json"
    run = ("run", engines / "selm_step.onnx", "--onnxrt")
    real = ("--load-inputs", inputs / "selm_step.json")
    assert not polygraphy(*run, *real, "--save-outputs", saved)
    assert not polygraphy(*run, *real, "--load-outputs", saved, *comparison)
    assert polygraphy(*run, "--val-range", "[1,1]", "--load-outputs", saved, *comparison)


def test_inputs_are_not_saved_into_the_bundle(engines):
    assert_refused(cli("save-inputs", engines, "-o", engines / "inputs"), "Name another")
