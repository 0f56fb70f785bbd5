"""The real CUDA backend's code, over a simulated driver."""

import gc
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest
from support import MIXTURE, VOICE, assert_refused, bench, cli, export, worst_errors

from streamtse import BackendError, BundleError, Extractor, Voice
from streamtse.export.target import Target, choose_target, local_device
from streamtse.export.tensorrt import gpu_build
from streamtse.runtime.backends.cuda.device import Device, Resources
from streamtse.runtime.backends.pool import MAX_IDLE_WORKSPACES, WorkspacePool
from streamtse.runtime.manifest import read_manifest

CHUNK = 2560
SHORT = MIXTURE[: 5 * CHUNK]
without_a_gpu = pytest.mark.skipif(local_device() is not None, reason="this machine has a GPU")


@pytest.fixture
def copy(engines, tmp_path):
    return shutil.copytree(engines, tmp_path / "a bundle")


@pytest.mark.parametrize("capture", ["works", "declines", "breaks"])
def test_engines_give_what_their_graphs_give_on_the_cpu(engines, simulated, capture):
    simulated.tensorrt.capture = capture
    extractor = Extractor(engines)
    assert ("CUDA graph replay" in extractor.backend.description) == (capture == "works")
    expected = Extractor(engines, "cpu", 1).extract(SHORT, VOICE)
    np.testing.assert_array_equal(extractor.extract(SHORT, VOICE), expected)


def test_every_chunk_is_one_upload_one_replay_and_one_download(engines, simulated):
    with Extractor(engines).open(VOICE) as stream:
        stream.push(SHORT[:CHUNK])  # the first also brings the voice
        simulated.calls.clear()
        stream.push(SHORT)
        calls = +simulated.calls
    once = ["cuMemcpyHtoDAsync", "cuGraphLaunch", "cuMemcpyDtoHAsync", "cuStreamSynchronize"]
    assert calls == dict.fromkeys([*once, "cuCtxPushCurrent", "cuCtxPopCurrent"], 5)


def test_each_graphs_state_moves_on_in_one_copy(engines, simulated):
    simulated.tensorrt.capture = "declines"  # so that the copies can be counted
    with (extractor := Extractor(engines)).open(VOICE) as stream:
        stream.push(SHORT[:CHUNK])
        simulated.calls.clear()
        stream.push(SHORT[:CHUNK])
    graphs = map(extractor.backend.manifest.graphs.get, extractor.backend.manifest.programs["next"])
    assert simulated.calls["cuMemcpyDtoDAsync"] == sum(bool(x.updates) for x in graphs) == 6


def test_a_reused_workspace_forgets_the_last_stream(engines, simulated):
    extractor = Extractor(engines)
    first = extractor.extract(SHORT, VOICE)
    extractor.extract(MIXTURE[::-1][: 4 * CHUNK], Voice(MIXTURE))
    simulated.calls.clear()
    np.testing.assert_array_equal(extractor.extract(SHORT, VOICE), first)
    assert simulated.calls["cuMemAlloc"] == simulated.calls["cuStreamBeginCapture"] == 0


def test_threads_share_a_card_and_idle_workspaces_are_bounded(engines, simulated):
    extractor = Extractor(engines)
    streams = [extractor.open(VOICE, seed=seed) for seed in range(7)]
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda s: np.concatenate([s.push(SHORT), s.flush()]), streams))
    for seed, output in enumerate(outputs):
        np.testing.assert_array_equal(output, extractor.extract(SHORT, VOICE, seed=seed))
    assert simulated.retained == 2 + MAX_IDLE_WORKSPACES  # the engines' and enrolment's too


def test_an_enrolment_does_not_wait_while_a_batch_warms_up():
    pool = WorkspacePool()

    def warm_up(graphs):
        threads.submit(pool.lend, None, ["enroll"], lambda _: Mock()).result(timeout=10)
        return Mock()

    with ThreadPoolExecutor(1) as threads:
        pool.lend(None, ["encoder", "codec"], warm_up)


def test_a_stream_outlives_its_extractor(engines, simulated):
    stream = Extractor(engines).open(VOICE)
    gc.collect()
    assert len(stream.push(SHORT)) + len(stream.flush()) == len(SHORT)
    assert simulated.live == {}
    assert simulated.calls["destroyed with no context"] == 0


def test_a_full_card_refuses_one_stream_and_harms_no_other(engines, simulated):
    extractor = Extractor(engines)
    with extractor.open(VOICE) as stream:
        held, simulated.free_bytes = set(simulated.live), 1000
        with pytest.raises(BackendError, match="OUT_OF_MEMORY"):
            extractor.open(VOICE)
        assert set(simulated.live) == held
        assert stream.push(SHORT).any()


@pytest.mark.parametrize(
    ("misuse", "status"),
    [
        (lambda r: r.capture(r.wait), "CAPTURE_UNSUPPORTED"),
        (lambda r: r.capture(lambda: r.allocate(8)), "CAPTURE_UNSUPPORTED"),
        (lambda r: r.upload(r.allocate(8), np.zeros(2)), "INVALID_VALUE"),
    ],
)
def test_the_simulator_refuses_misuse(simulated, misuse, status):
    resources = Resources(Device(0))
    with resources.current(), pytest.raises(BackendError, match=status):
        misuse(resources)
    resources.close()


def test_opset_20_graphs_bound_to_simulated_device_buffers_match_pytorch(volta, simulated_onnx_gpu):
    """The CPU provider does the arithmetic here. test_gpu.py runs the real CUDA provider."""
    assert max(worst_errors(volta, "cuda").values()) <= 1e-2


def test_onnx_runtime_may_compute_dynamic_shapes_on_the_cpu(laura_for_gpu, simulated_onnx_gpu):
    output = Extractor(laura_for_gpu).extract(SHORT, VOICE)
    np.testing.assert_array_equal(output, Extractor(laura_for_gpu, "cpu", 1).extract(SHORT, VOICE))


def test_onnx_runtime_may_not_fall_back_to_the_cpu(volta, simulated, monkeypatch):
    with pytest.raises(BackendError, match="needs onnxruntime-gpu"):
        Extractor(volta)
    # Installed, but unable to load CUDA: the library itself would carry on with the CPU.
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    with pytest.raises(BackendError, match="cannot load"):
        Extractor(volta)


@without_a_gpu
def test_a_missing_gpu_is_named_at_load(engines, monkeypatch, tmp_path):
    with pytest.raises(BackendError, match="No NVIDIA driver"):
        Extractor(engines)
    assert_refused(export("--backend", "tensorrt", "-o", tmp_path / "b"), "driver", "--gpu sm89")
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(BackendError, match="needs cuda-bindings"):
        Extractor(engines)


def test_a_missing_card_or_library_is_named(engines, simulated, monkeypatch):
    with pytest.raises(BackendError, match="no GPU cuda:1"):
        Extractor(engines, "cuda:1")
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    with pytest.raises(BackendError, match="needs tensorrt_rtx"):
        Extractor(engines)


def test_mismatched_engines_are_refused_with_both_values(copy, simulated):
    built = simulated.tensorrt.__version__
    simulated.capability, simulated.tensorrt.__version__ = (8, 6), "9.9"
    with pytest.raises(BundleError) as refusal:
        Extractor(copy)
    for part in (f"{built} for sm89", "9.9 for sm86", f"streamtse build-engines '{copy}'"):
        assert part in str(refusal.value)
    del refusal  # its traceback holds the half-loaded backend


def test_a_cut_engine_is_refused_and_rebuilt_without_torch(copy):
    size = (copy / "arlm.plan").stat().st_size
    (copy / "arlm.plan").write_bytes(b"cut")
    with pytest.raises(BundleError, match=f"3 bytes but was written with {size}.*build-engines"):
        Extractor(copy)
    program = "import sys; sys.modules['torch'] = None; from streamtse.cli.main import main; main()"
    command = [sys.executable, "-c", program, "build-engines", copy, "--gpu", "sm89"]
    subprocess.run(command, check=True)
    assert read_manifest(copy).files["arlm.plan"]["bytes"] == size


def test_a_stream_joins_with_no_large_upload_and_one_wait(engines, simulated):
    extractor = Extractor(engines)
    extractor.extract(SHORT[:CHUNK], VOICE)
    simulated.calls.clear()
    with extractor.open(VOICE) as stream:
        stream.push(SHORT[:CHUNK])
    assert simulated.calls["cuStreamSynchronize"] == 1
    assert simulated.calls["pageable bytes"] == 8  # top_k


def test_a_dropped_voice_leaves_its_memory_to_the_next(engines, simulated):
    extractor = Extractor(engines)
    extractor.enroll(MIXTURE)
    simulated.calls.clear()
    voice = extractor.enroll(MIXTURE[::-1])
    assert simulated.calls["cuMemAlloc"] == 0
    expected = Extractor(engines, "cpu", 1).extract(SHORT, voice)
    np.testing.assert_array_equal(extractor.extract(SHORT, voice), expected)


def test_engines_are_compiled_once_for_each_driver(engines, simulated, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    counts = []
    for simulated.version in (13_000, 13_000, 13_010, 13_010):
        simulated.calls.clear()
        graphs = len(Extractor(engines).backend.manifest.graphs)
        counts.append(simulated.calls["engine compilation"])
    assert counts == [graphs, 0, graphs, 0]


def test_opset_20_engines_are_rebuilt_and_checked_on_the_card(
    volta, simulated, tmp_path, monkeypatch
):
    monkeypatch.setattr(gpu_build, "has_triton", lambda: False)  # test_split_graphs.py has that
    copy = shutil.copytree(volta, tmp_path / "copy")
    result = cli("build-engines", copy)
    assert result.exit_code == 0, result.output
    assert result.stdout.count(" ok") == 7
    assert not read_manifest(copy).graphs["selm_step"].in_place


def test_graphs_for_newer_cards_are_not_built_for_volta(copy):
    assert_refused(cli("build-engines", copy, "--gpu", "sm_70"), "graphs of its own")


def test_with_a_card_a_bare_export_builds_and_checks_engines(
    engines, simulated, tmp_path, monkeypatch
):
    def already_traced(model, chunking, target, plan, folder):
        assert target == Target("tensorrt", "sm89", "fp16", weight_only=True)
        unbuilt = shutil.ignore_patterns("*.plan", "*.cubin", "expected.npz")
        shutil.copytree(engines, folder, ignore=unbuilt, dirs_exist_ok=True)
        return read_manifest(engines)

    monkeypatch.setattr("streamtse.export.bundle._write_graphs", already_traced)
    monkeypatch.setattr(gpu_build, "has_triton", lambda: False)
    result = export("--model", "tiny-random", "--chunk", 160, "-o", tmp_path / "b")
    for part in ("on Simulated GPU, CUDA graph replay", "whole chunks", "Kernels: none"):
        assert part in result.stdout
    assert Extractor(tmp_path / "b").extract(SHORT, VOICE).any()


def test_options_override_the_card(simulated):
    assert choose_target(None, "none", None) == Target("onnx", None, "int8")
    assert choose_target(None, "8.6", "int8") == Target("tensorrt", "sm86", "int8")


def test_bench_refuses_a_baseline_that_cannot_run_before_it_times(engines, simulated):
    assert_refused(bench("--bundle", engines, "--count", 1_000_000), "cannot use", "--no-baseline")


def test_bench_names_the_card(engines, simulated, tmp_path):
    options = ["--count", 2, "--paced", "--no-baseline", "--json", tmp_path / "r.json"]
    assert bench("--bundle", engines, *options).exit_code == 0
    saved = json.loads((tmp_path / "r.json").read_text())
    assert saved["hardware"] == "Simulated GPU (sm89)"
    assert saved["stream_gpu_mb"] == read_manifest(engines).stream_bytes / 1e6
    assert saved["runtime"]["backend"].endswith("on Simulated GPU, CUDA graph replay")
