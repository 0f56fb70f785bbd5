"""What `export-engines` chooses on each kind of machine, and what `streamtse doctor` says of it."""

import sys
from types import ModuleType

import pytest
from support import assert_refused, cli, export

from streamtse import BackendError, Extractor
from streamtse.export.target import Target, choose_target, local_device


@pytest.fixture(autouse=True)
def named_extras(monkeypatch):
    """An install command lists an extra's packages. Here it is just that extra's name."""
    for module in ("runtime.backends.cuda.installs", "export.tensorrt.engine_builder"):
        monkeypatch.setattr(f"streamtse.{module}.install_command", lambda extra: f"[{extra}]")


@pytest.fixture
def cuda_torch(simulated, monkeypatch):
    monkeypatch.setattr("streamtse.runtime.backends.pytorch.cards.torch_runs_on", lambda _: True)


def test_tensorrt_is_preferred_where_it_works(simulated, cuda_torch):
    assert choose_target(None, None, None) == Target("tensorrt", "sm89", "fp16")
    report = cli("doctor").stdout
    for line in (
        "Card: Simulated GPU (sm89), 24 GiB",
        "Driver: supports CUDA 13.0",
        "--backend tensorrt: works, and is the default",
        "--backend onnx: will not work. This needs onnxruntime-gpu",
        "--backend torch: works\n",
    ):
        assert line in report


def test_pytorch_is_chosen_when_nothing_else_can_use_the_card(simulated, cuda_torch):
    simulated.capability = (9, 0)
    assert choose_target(None, None, None) == Target("torch", "sm90", "fp16")
    assert "--backend torch: works, and is the default" in cli("doctor").stdout


@pytest.mark.parametrize(
    ("capability", "driver", "cure"),
    [
        ((7, 0), 12_080, "[v100]"),
        ((8, 9), 12_080, "580 or later, or uninstall tensorrt_rtx and run: [gpu-cu12]"),
        ((9, 0), 13_000, "[tensorrt]"),
        ((9, 0), 12_080, "[tensorrt-cu12]"),
    ],
)
def test_the_advice_suits_the_card_and_its_driver(simulated, tmp_path, capability, driver, cure):
    simulated.capability, simulated.version = capability, driver
    assert_refused(export("--model", "tiny-random", "-o", tmp_path / "bundle"), cure)
    assert cure in cli("doctor").stdout


def test_an_old_driver_is_named_at_load(engines, simulated):
    simulated.version = 12_040
    with pytest.raises(BackendError, match=r"built for CUDA 13, but .* has CUDA 12\.4"):
        Extractor(engines)


def test_doctor_reports_libraries_that_are_installed_but_broken(simulated, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", ModuleType("onnxruntime"))
    monkeypatch.setitem(sys.modules, "streamtse.runtime.backends.pytorch.cards", None)
    report = cli("doctor").stdout
    assert "pip uninstall onnxruntime onnxruntime-gpu" in report
    assert "--backend torch: will not work. PyTorch cannot be imported" in report


def test_with_no_gpu_library_a_card_is_left_alone(simulated, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    assert choose_target(None, None, None) == Target("onnx", None, "int8")


@pytest.mark.skipif(local_device() is not None, reason="this machine has a GPU")
def test_doctor_with_no_card():
    result = cli("doctor")
    assert result.exit_code == 0
    for part in ("Card: none", "onnxruntime ", "CPU: works"):
        assert part in result.stdout
