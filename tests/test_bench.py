"""`bench-rtf` reports what it ran. No test here asserts a speed."""

import json
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support import assert_refused, bench, cli, tiny_model

from streamtse import Stream
from streamtse.bench import roofline, timing, width
from streamtse.runtime.manifest import read_manifest


def test_bench_reports_the_runtime_beside_its_baseline(bundle, tmp_path):
    result = bench(
        "--bundle", bundle(), "--count", 3, "--threads", 1, "--json", tmp_path / "r.json"
    )
    assert result.exit_code == 0
    saved = json.loads((tmp_path / "r.json").read_text())
    runtime, baseline = saved["runtime"], saved["baselines"]["PyTorch eager"]
    assert (saved["model"], saved["chunk_ms"], saved["precision"]) == ("tiny-random", 560, "fp32")
    assert runtime["backend"].startswith("ONNX Runtime")
    assert saved["speedups"]["PyTorch eager"] == pytest.approx(baseline["rtf"] / runtime["rtf"])
    for side in (runtime, baseline):
        assert side["backend"].endswith("1 thread")
        assert list(side["stages_ms"]) == [
            "encoder",
            "selm_prefill",
            "selm_step",
            "arlm",
            "codec",
        ]
        assert 0 < side["p50_ms"] <= side["p99_ms"] <= side["max_ms"]
        assert f"{side['rtf']:.4f}" in result.stdout


@pytest.mark.parametrize(
    ("bytes_per_second", "macs_per_second", "nanoseconds_per_value"),
    [(1e9, 1e9, 4), (8e9, 0.1e9, 10)],
    ids=["limited by memory", "limited by arithmetic"],
)
def test_the_roofline_is_the_slower_of_reading_and_multiplying(
    tiny, monkeypatch, bytes_per_second, macs_per_second, nanoseconds_per_value
):
    monkeypatch.setattr(roofline, "_measure_bandwidth", lambda size: bytes_per_second)
    monkeypatch.setattr(roofline, "_measure_mac_rate", lambda int8: macs_per_second)
    found = roofline.stage_roofline(tiny_model(), tiny.backend.manifest)
    # Two layers of width 32, each with 4 + 2 square matrices, plus the input and output layers.
    weights, prefix, block = 2 * 6 * 32 * 32 + 16 * 32 + 32 * 66, 95, 50
    keys = sum(prefix + 2 * block + position for position in range(38, block + 1))
    # Each of the 13 decode steps reads every 4-byte value once, and multiplies by it once.
    values = 13 * weights + 2 * 3 * 32 * keys
    assert found.gigamacs["selm_step"] == pytest.approx(values / 1e9)
    assert found.megabytes["selm_step"] == pytest.approx(4 * values / 1e6)
    assert found.ms["selm_step"] == pytest.approx(values * nanoseconds_per_value / 1e6)


def test_all_baselines_runs_compiled_graphs_and_an_fp32_bundle(bundle, monkeypatch):
    graph_runs, traced = [], bundle()

    def run_captured_graph(graph, example_inputs, **options):
        def run(*inputs):
            graph_runs.append(graph)
            return graph(*inputs)

        return run

    def already_traced(model, chunking, target, plan, folder):
        assert (chunking, target.precision) == (read_manifest(traced).chunking, "fp32")
        return read_manifest(shutil.copytree(traced, folder, dirs_exist_ok=True))

    # torch.compile really captures the steps. Only Inductor's C++ build, of minutes, is left out.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=run_captured_graph))
    monkeypatch.setattr(timing, "STAGE_CHUNKS", 1)
    monkeypatch.setattr("streamtse.export.bundle._write_graphs", already_traced)
    result = bench("--bundle", bundle(), "--count", 1, "--threads", 1, "--all-baselines")
    names = [line.partition("x ")[2] for line in result.stdout.splitlines()[-3:]]
    assert names == ["PyTorch eager", "torch.compile", "ONNX FP32"]
    assert len(set(graph_runs)) >= len(read_manifest(bundle()).stream_graphs)
    assert "roofline" in result.stdout


def test_the_width_benchmark_goes_through_every_interface(bundle, tmp_path, monkeypatch):
    def export(_, folder, chunk_ms):
        folder.symlink_to(bundle(chunk=80))
        return width.Run(1.0, 0.0, "")

    monkeypatch.setattr(width.Width, "_export", export)
    monkeypatch.setattr(width, "STARTS", 1)
    options = ("--count", 1, "--minutes", 0.1, "--threads", 1, "--json", tmp_path / "w.json")
    assert cli("bench-width", "--model", "tiny-random", *options).exit_code == 0
    results = json.loads((tmp_path / "w.json").read_text())
    figures = results["tiny-random"]
    assert (len(results["Start-up"]), len(figures)) == (2, 13)
    assert 30 < figures["Memory with one stream, MB"] < 300  # and so not this process's


def saved_run(hardware, rtf):
    facts = {"model": "paper-random", "precision": "fp16", "chunk_ms": 560, "hardware": hardware}
    return facts | {"runtime": {"rtf": rtf}, "speedups": {"PyTorch eager": 12.34}}


def test_compare_sets_results_beside_the_papers(tmp_path):
    one, sweep, picture = tmp_path / "a.json", tmp_path / "b.json", tmp_path / "plot.svg"
    one.write_text(json.dumps(saved_run(r"Card $\a$", 0.0123)))
    sweep.write_text(json.dumps([saved_run("B", 0.5), saved_run("C", 0.25)]))
    rows = bench("--compare", one, sweep, "--plot", picture).stdout.splitlines()[2:-1]
    rtfs = ["0.0123", "0.5000", "0.2500", "0.4330", "0.2480", "0.1820"]
    assert [row.split()[-3] for row in rows] == rtfs
    assert r"Card $\a$" in picture.read_text()
    one.write_text("{}")
    assert_refused(bench("--compare", one), "a.json holds no results")


def test_a_paced_run_counts_the_wait_behind_a_late_chunk(tiny, monkeypatch):
    now = [0.0]
    clock = SimpleNamespace(perf_counter=lambda: now[0], perf_counter_ns=lambda: 0)
    clock.sleep = lambda seconds: now.__setitem__(0, now[0] + seconds)
    monkeypatch.setattr(timing, "time", clock)
    filling = tiny.backend.manifest.chunking.blocks + 1
    costs = iter([0.1] * filling + [1.3, 0.1, 0.1, 0.1])
    monkeypatch.setattr(Stream, "push", lambda *_: clock.sleep(next(costs, 0)))
    result = timing.time_backend(tiny.backend, 4, paced=True)
    # Done 1.3, 0.84, 0.38 and 0.1 s after each was due.
    assert (result.missed_deadlines, result.p50_ms) == (2, pytest.approx(610))
