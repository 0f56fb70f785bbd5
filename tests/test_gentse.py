"""GenTSE, through the same exporter, runtime and commands as the other families."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch
import transformers
from support import (
    MIXTURE,
    REFERENCE,
    VOICE,
    assert_refused,
    bench,
    cli,
    export,
    rms,
    watching,
    worst_errors,
)
from training import log, train

from streamtse import Extractor, SettingError
from streamtse.model.checkpoints.files import load_model, random_model, weights_hash

TINY = "gentse-tiny-random"


@pytest.fixture(scope="module")
def folder(bundle):
    return bundle(TINY, None, "fp32")


@pytest.fixture(scope="module")
def gentse(folder):
    return Extractor(folder, threads=1)


def test_fp32_matches_pytorch_with_the_same_greedy_tokens(folder):
    errors = worst_errors(folder)
    assert errors["semantic: greedy tokens"] == errors["acoustic: greedy tokens"] == 0
    assert max(errors.values()) <= 1e-4


def test_seeded_weights_do_not_depend_on_the_number_of_threads():
    config = load_model(TINY).config
    wide = replace(config.wavlm, hidden_size=256, num_conv_pos_embeddings=16, num_hidden_layers=1)
    hashes = set()
    for threads in (3, 1):
        torch.set_num_threads(threads)
        hashes.add(weights_hash(random_model(replace(config, wavlm=wide))))
    assert len(hashes) == 1


def test_fp16_engines_build_and_run_as_their_graphs_do(bundle, request):
    pytest.importorskip("tensorrt_rtx")
    folder = bundle(TINY, None, "fp16", "--gpu", "sm89", "--context", 1)
    assert len(list(folder.glob("*.plan"))) == 6
    expected = Extractor(folder, "cpu", 1).extract(MIXTURE[:20_000], VOICE)
    request.getfixturevalue("simulated")
    np.testing.assert_array_equal(Extractor(folder).extract(MIXTURE[:20_000], VOICE), expected)


@pytest.mark.parametrize("samples", [1, 1_281, 32_000, 32_001, 90_000])
def test_any_length_comes_back_as_long_and_no_louder(gentse, samples):
    output = gentse.extract(MIXTURE[5_000:][:samples], VOICE)
    assert len(output) == samples
    assert 0 < rms(output) <= rms(MIXTURE[5_000:][:samples]) * (1.01 if samples > 1 else 20)


def test_level_and_silence_pass_through(gentse):
    loud, quiet = (gentse.extract(MIXTURE[:20_000] * x, VOICE, top_k=1) for x in (1, 2**-10))
    np.testing.assert_allclose(quiet * 2**10, loud, atol=1e-3 * rms(loud))
    assert not gentse.extract(np.zeros(20_000), VOICE).any()


def test_each_segment_is_prompted_with_both_stages_tokens_for_its_overlap(gentse):
    backend, seen = gentse.backend, {"acoustic_prefill": [], "codec_segment": []}
    for graph, found in seen.items():
        backend = watching(backend, graph, "spoken", found)
    Extractor.from_backend(backend).extract(MIXTURE[:50_000], VOICE)
    overlap = backend.manifest.offline.overlap_samples // 320
    for first, second in seen.values():
        np.testing.assert_array_equal(first[:, -overlap:], second[:, :overlap])


def test_it_runs_with_no_torch(folder, tmp_path):
    soundfile.write(tmp_path / "a.wav", REFERENCE, 16_000)
    program = "import sys; sys.modules['torch'] = None; from streamtse.cli.main import *; main()"
    arguments = ["extract", "a.wav", "--reference", "a.wav", "-o", "b.wav", "--bundle", folder]
    subprocess.run([sys.executable, "-c", program, *arguments], cwd=tmp_path, check=True)
    assert soundfile.info(tmp_path / "b.wav").frames == len(REFERENCE)


def test_verify_evaluate_and_bench_take_it(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("streamtse.bench.timing.OFFLINE_MS", 400)
    assert cli("verify", folder).exit_code == 0
    bench("--bundle", folder, "--count", 1, "--threads", 1, "--json", tmp_path / "r.json")
    saved = json.loads((tmp_path / "r.json").read_text())
    assert saved["runtime"]["stages_ms"].keys() == saved["floors"]["ms"].keys() > {"acoustic_step"}
    soundfile.write(tmp_path / "a.wav", REFERENCE[:20_000], 16_000)
    soundfile.write(tmp_path / "b.wav", MIXTURE, 16_000)
    (tmp_path / "list.csv").write_text("target,interferer,reference,snr_db\na.wav,b.wav,a.wav,3")
    options = "--bundle", folder, "--measure", "none", "--plot", tmp_path / "p.png"
    assert "SI-SDR improvement" in cli("evaluate", tmp_path / "list.csv", *options).stdout


def test_what_it_cannot_do_is_refused_with_the_reason(gentse, tmp_path):
    result = export("--model", "gentse-random", "--gpu", "none", "-o", tmp_path / "b")
    assert_refused(result, "GenTSE cannot stream", "--offline")
    with pytest.raises(SettingError, match="cannot stream"):
        gentse.open(VOICE)
    with pytest.raises(SettingError, match="Only LauraTSE"):
        gentse.extract_as_published(MIXTURE[:9_000], REFERENCE[:20_000])


def publish(**layout):
    """Save random stand-ins for the three pretrained parts. Return WavLM, DAC and the table."""
    transformers.set_seed(0)
    wavlm = transformers.WavLMModel(
        transformers.WavLMConfig(
            hidden_size=12,
            num_hidden_layers=3,
            num_attention_heads=2,
            intermediate_size=8,
            conv_dim=[6] * 7,
            num_conv_pos_embeddings=4,
            num_conv_pos_embedding_groups=2,
            num_buckets=16,
            max_bucket_distance=20,
            initializer_range=0.5,
            **layout,
        )
    )
    dac = transformers.DacModel(
        transformers.DacConfig(
            encoder_hidden_size=2, downsampling_ratios=[5, 64], decoder_hidden_size=8, n_codebooks=1
        )
    )
    wavlm.save_pretrained("wavlm")
    dac.save_pretrained("dac")
    safetensors.torch.save_file(load_model(TINY).codec.state_dict(), "codec.st")
    return wavlm.eval(), dac, '[pretrained]\nwavlm = "wavlm"\ndac = "dac"\ncodec = "codec.st"'


@pytest.mark.usefixtures("in_tmp_path", "all_fused")
@pytest.mark.parametrize("large", [True, False])
def test_pretrained_front_ends_give_transformers_own_frames(large):
    norm = "layer" if large else "group"
    wavlm, dac, table = publish(do_stable_layer_norm=large, feat_extract_norm=norm)
    assert train(preset="gentse-tiny", phase="kmeans", steps=1, tables=table).exit_code == 0
    model, x = load_model("run/model.safetensors"), torch.tensor(MIXTURE[None, :12_800])
    with torch.no_grad():
        layers = wavlm(torch.nn.functional.pad(x, (40, 40)), output_hidden_states=True)
        torch.testing.assert_close(model.encoder.semantic(x), layers.hidden_states[2])
        torch.testing.assert_close(model.encoder.acoustic(x), dac.encoder(x[:, None]).mT)
    assert model.untrained and model.codec.entries.equal(load_model(TINY).codec.entries)
    if not large:  # the tiny preset has the other layout
        result = export("--model", "run/model.safetensors", "--offline", "--gpu", "none")
        assert result.exit_code == 0 and "untrained" in result.stderr


@pytest.mark.usefixtures("in_tmp_path")
def test_the_phases_follow_each_other_and_each_moves_only_its_own_part(monkeypatch):
    Path("taste.py").write_text("def loudness(samples):\n    return float(abs(samples).mean())")
    monkeypatch.syspath_prepend(".")
    train(preset="gentse-tiny", phase="kmeans", output="kmeans")
    both = {"semantic", "semantic_inputs", "meanings", "acoustic", "acoustic_inputs"}
    before, table = "kmeans", '[preference]\nscorer = "taste:loudness"\ncandidates = 3'
    for phase, moving in (("teacher", both), ("flc", both), ("dpo", {"acoustic"})):
        source = f"{before}/model.safetensors"
        train(preset=None, start_from=source, phase=phase, output=phase, tables=table)
        old, new = (load_model(f"{x}/model.safetensors").state_dict() for x in (before, phase))
        assert {name.split(".")[0] for name in new if not new[name].equal(old[name])} == moving
        before = phase
    assert "held_out_margin" in log("dpo")[-1]


@pytest.mark.usefixtures("in_tmp_path")
def test_a_part_that_does_not_fit_is_refused():
    publish()
    for entry, cause in (('wavlm = "dac"', "the WavLM dac"), ('codec = "none"', "the codec none")):
        table = f"[pretrained]\n{entry}"
        assert_refused(train(preset="gentse-tiny", phase="kmeans", tables=table), cause)
    assert_refused(train(phase="kmeans"), "no kmeans phase")
    assert not Path("run").exists()
