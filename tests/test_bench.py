"""`bench-rtf` reports what it ran. No test here asserts a speed."""

import json
from types import SimpleNamespace

import pytest
from support import assert_refused, bench

from streamtse import Stream
from streamtse.bench import timing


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


def saved_run(hardware, rtf):
    facts = {"model": "paper-random", "precision": "fp16", "chunk_ms": 560, "hardware": hardware}
    return facts | {"runtime": {"rtf": rtf}, "speedups": {"PyTorch eager": 12.34}}


def test_compare_sets_results_beside_the_papers(tmp_path):
    one, sweep, picture = tmp_path / "a.json", tmp_path / "b.json", tmp_path / "plot.svg"
    one.write_text(json.dumps(saved_run(r"Card $\a$", 0.0123)))
    sweep.write_text(json.dumps([saved_run("B", 0.5), saved_run("C", 0.25)]))
    rows = bench("--compare", one, sweep, "--plot", picture).stdout.splitlines()[2:-1]
    rtfs = ["0.0123", "0.5000", "0.2500", "0.4330", "0.2480", "0.1820"]
    assert [row.split()[-2] for row in rows] == rtfs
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
