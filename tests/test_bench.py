"""`bench-rtf` and `streamtse evaluate` report what they ran. No test here asserts a speed."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from support import MIXTURE, REFERENCE, assert_refused, bench, cli

from streamtse import Stream
from streamtse.bench import timing
from streamtse.bench.quality import Case, mix, read_cases, si_sdr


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


def test_mixing_and_scoring_agree_on_decibels():
    noise = np.random.default_rng(0).normal(size=50_000).astype(np.float32)
    target, interferer = mix(MIXTURE, noise, -4)
    assert len(target) == len(interferer) == 50_000
    assert si_sdr(3 * (target + interferer), target) == pytest.approx(-4, abs=0.1)


@pytest.mark.parametrize(
    "text",
    [
        "target,interferer,reference,snr_db\na.wav,b.wav,c.wav,1.5\n",
        "\ufeffMy list\r\n\r\nid;Target;Interferer;Reference; SNR_dB\r\n"
        ";;;;\r\n1;a.wav;b.wav;c.wav;1,5",
        'snr_db\ttarget\tinterferer\treference\n\n1.5\t"a.wav"\tb.wav \tc.wav\n',
    ],
)
def test_lists_as_people_save_them(tmp_path, text):
    (tmp_path / "list.csv").write_bytes(text.encode())
    files = (tmp_path / name for name in ("a.wav", "b.wav", "c.wav"))
    assert read_cases(tmp_path / "list.csv") == [Case(*files, 1.5)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n", "no header"),
        ("target,interferer,reference,snr_db\n", "no mixtures"),
        ("target,interferer,reference,snr_db\na,b,c,1,5\n", "Line 2"),
        ("target,interferer,reference,snr_db\n\na,b,c,loud\n", "Line 3"),
        ("target,interferer,reference,snr_db\na,b,c,1\nTotal,,,1\n", "Line 3"),
    ],
)
def test_a_bad_list_names_its_fault(tmp_path, text, cause):
    (tmp_path / "list.csv").write_text(text)
    assert_refused(cli("evaluate", tmp_path / "list.csv"), cause)


def test_evaluate_gives_noise_no_credit(bundle, tmp_path):
    soundfile.write(tmp_path / "a.wav", REFERENCE, 16_000)
    soundfile.write(tmp_path / "b.wav", MIXTURE, 16_000)
    (tmp_path / "list.csv").write_text("target,interferer,reference,snr_db\na.wav,b.wav,a.wav,3")
    rows = cli("evaluate", tmp_path / "list.csv", "--bundle", bundle()).stdout.splitlines()[-2:]
    assert [row.split()[:2] for row in rows] == [["as", "listed"], ["SNR", "negated"]]
    assert all(float(row.split()[2]) < -10 for row in rows)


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
