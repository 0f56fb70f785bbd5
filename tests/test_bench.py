"""`bench-rtf` and `streamtse evaluate` report what they ran. No test here asserts a speed."""

import json

import numpy as np
import pytest
import soundfile
from support import MIXTURE, REFERENCE, assert_refused, bench, cli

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
    for timing in (runtime, baseline):
        assert timing["backend"].endswith("1 thread")
        assert list(timing["stages_ms"]) == [
            "encoder",
            "selm_prefill",
            "selm_step",
            "arlm",
            "codec",
        ]
        assert 0 < timing["p50_ms"] <= timing["p99_ms"] <= timing["max_ms"]
        assert f"{timing['rtf']:.4f}" in result.stdout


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
