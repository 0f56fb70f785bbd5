"""The two StarTSEs that speak through Mimi: on a tiny Mimi, and then on the real one."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import safetensors
import soundfile
import torch
from support import (
    HER_VOICE,
    MAN,
    MIXTURE,
    REFERENCE,
    VOICE,
    WOMAN,
    assert_refused,
    cli,
    rms,
    tiny_model,
    weights_file,
)
from training import log, train

from streamtse import CheckpointError, Extractor, SettingError
from streamtse.chunking import Chunking
from streamtse.evaluation.signal_measures import si_sdr
from streamtse.export.parity.compare import compare
from streamtse.model.checkpoints import files
from streamtse.model.checkpoints.files import (
    load_model,
    random_model,
    save_checkpoint,
    weights_hash,
)
from streamtse.model.families import steps_for
from streamtse.model.layers.stack import StackConfig
from streamtse.model.startse_mimi.config import MimiConfig
from streamtse.runtime.backends.pytorch.backend import TorchBackend
from streamtse.runtime.manifest import read_manifest
from streamtse.starter import DEMO_RECORDINGS

STACK = StackConfig(16, 2, 32, 1)
SIZES = {"codec": "mimi-tiny", "dimension": 16, "hop_width": 4}
TABLES = "[model]\n" + "".join(f"{name} = {x!r}\n" for name, x in SIZES.items())


def on_filter(**changes):
    starter = tiny_model(codec="envelope", top_k=1).config
    config = MimiConfig(starter, STACK, STACK, STACK, reference_seconds=1.5, **SIZES | changes)
    model = random_model(config)
    generator = torch.Generator().manual_seed(0)
    for stack in filter(None, (model.selm, model.arlm)):  # else they would correct nothing
        torch.nn.init.normal_(stack.output.weight, generator=generator, std=0.3)
    return model


MODELS = {
    "on the filter": on_filter,
    "with no SELM": lambda: on_filter(use_selm=False),
    "from log-mel": lambda: tiny_model(codec="mimi-tiny"),
}


def eager(model, chunk_ms):
    return TorchBackend(steps_for(model, Chunking(chunk_ms, 2 * chunk_ms / 1000)))


@pytest.mark.parametrize("chunk_ms", [80, 400])
@pytest.mark.parametrize("kind", MODELS)
def test_a_stream_equals_the_whole_sequence_forward(kind, chunk_ms):
    model = MODELS[kind]()
    report = compare(model, eager(model, chunk_ms), (MIXTURE, REFERENCE))
    assert report.passed, report.text()


@pytest.mark.parametrize("kind", MODELS)
def test_even_random_weights_follow_the_level_and_keep_silence_silent(kind):
    extractor, mixture = Extractor.from_backend(eager(MODELS[kind](), 400)), MIXTURE[:12_800]
    loud, quiet = (extractor.extract(gain * mixture, VOICE, top_k=1) for gain in (2.0, 0.5))
    assert np.std(loud) / np.std(quiet) == pytest.approx(4, rel=0.1)
    assert not extractor.extract(0 * mixture, VOICE).any()


def test_training_leaves_the_starter_alone_and_saves_it_but_not_mimi(in_tmp_path):
    starter = weights_file(Path("starter.safetensors"), codec="envelope")
    options = {"preset": "startse-mimi", "tables": TABLES, "start_from": str(starter)}
    result = train(**options, steps=6, chunks_ms=[160], crops_seconds=[0.32], other_rate=5e-3)
    assert result.exit_code == 0, result.output
    assert log()[-1]["held_out_distortion"] < log()[0]["held_out_distortion"]
    expected = load_model(str(starter)).half().float()
    starter.unlink()
    assert weights_hash(load_model("run/model.safetensors").filter) == weights_hash(expected)
    with safetensors.safe_open("run/model.safetensors", "pt") as file:
        assert not [name for name in file.keys() if name.startswith("codec.")]  # noqa: SIM118


def test_it_refuses_to_build_on_a_model_that_is_no_filter(in_tmp_path):
    assert_refused(train(preset="startse-mimi", start_from="tiny-random"), "from a starter")


def test_the_papers_model_learns_mimis_tokens_from_log_mel(in_tmp_path):
    result = train(tables='[model]\ncodec = "mimi-tiny"', steps=8, other_rate=1e-2)
    assert result.exit_code == 0 and "codec is random" not in result.output
    assert log()[-1]["held_out_nll"] < 0.7 * log()[0]["held_out_nll"]
    model = load_model("run/model.safetensors")
    assert torch.equal(model.codebooks.entries, model.codec.mimi.codebooks.entries)


def test_sizes_that_do_not_fit_mimi_are_refused():
    with pytest.raises(SettingError, match="dimension = 16"):
        tiny_model(codec="mimi-tiny", dimension=8)
    with pytest.raises(SettingError, match="must be a starter"):
        dataclasses.replace(on_filter().config, filter=tiny_model().config)


def test_only_the_packages_form_of_a_checkpoint_depends_on_its_starter(tmp_path, monkeypatch):
    model, starter = on_filter().half().float(), tmp_path / "starter"
    monkeypatch.setattr(files, "STARTER_CHECKPOINT", starter)
    save_checkpoint(model.filter, starter)
    save_checkpoint(model, tmp_path / "users")
    files.save_without_starter(model, tmp_path / "packages")
    assert weights_hash(load_model(str(tmp_path / "packages"))) == weights_hash(model)

    save_checkpoint(random_model(model.config.filter, seed=1), starter)
    assert weights_hash(load_model(str(tmp_path / "users"))) == weights_hash(model)
    with pytest.raises(CheckpointError, match="another starter"):
        load_model(str(tmp_path / "packages"))
    with pytest.raises(CheckpointError, match="not the starter"):
        files.save_without_starter(model, tmp_path / "packages")


@pytest.fixture
def speaking(hub, bundle):
    """An INT8 bundle of the shipped model. It cannot load if the starter has changed under it."""
    return bundle("startse-mimi", 560, "int8", "--context", 1.2)


def test_it_regenerates_the_target_with_fused_kernels(speaking, in_tmp_path):
    mixture, her = (WOMAN + MAN)[:48_000], WOMAN[:48_000]
    soundfile.write("mix.wav", mixture, 16_000, "FLOAT")
    options = "--reference", DEMO_RECORDINGS / "woman-reference.ogg", "--bundle", speaking
    assert cli("extract", "mix.wav", "-o", "out.wav", *options).exit_code == 0
    output = soundfile.read("out.wav", dtype="float32")[0]
    assert si_sdr(output, her) > si_sdr(output, MAN[:48_000]) + 10
    assert rms(output) == pytest.approx(rms(her), rel=0.3)
    assert len(read_manifest(speaking).fused.mimi) == 4


def test_it_invents_no_speech(speaking):
    extractor = Extractor(speaking, threads=1)
    hiss = np.random.default_rng(0).normal(0, 0.01, 24_000).astype(np.float32)
    assert not extractor.extract(0 * hiss, HER_VOICE).any()
    for without_her in (hiss, MAN[:24_000]):
        assert rms(extractor.extract(without_her, HER_VOICE)) < rms(without_her)
