"""`streamtse train`, on a few synthetic speakers."""

import json

import numpy as np
import pytest
import soundfile
import torch
from support import assert_refused, cli, tiny_model

from streamtse.calibration.voices import babble
from streamtse.chunking import Chunking
from streamtse.model.checkpoint import load_model
from streamtse.model.config import PRESETS
from streamtse.train.corpus import Corpus
from streamtse.train.mixing import Mixer, Shares
from streamtse.train.muon import Muon
from streamtse.train.objective import Objective

RECIPE = """
preset = "starter"
minutes = 0.001
batch_size = 2
crops_seconds = [0.6]
chunks_ms = [560]
references_seconds = [1.0]
matrix_rate = 2e-3
other_rate = 2e-3
weight_decay = 0.01
held_out_speakers = 2
"""
TAPES = {str(pitch): babble(48_000, pitch, pitch) for pitch in (100, 140, 200, 280)}


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, tape in TAPES.items():
        (tmp_path / "speech" / name).mkdir(parents=True)
        soundfile.write(f"speech/{name}/a.FLAC", tape, 16_000)

    def run(*options, recipe=RECIPE):
        (tmp_path / "recipe.toml").write_text(recipe)
        return cli("train", "recipe.toml", "--speech", "speech", "-o", "run", *options)

    return run


def test_training_writes_a_checkpoint_and_resumes(train, tmp_path):
    def log():
        return [json.loads(line) for line in (tmp_path / "run/log.jsonl").read_text().splitlines()]

    assert train().exit_code == 0
    first = log()
    assert load_model("run/model.safetensors").config == PRESETS["starter"]
    assert train("--minutes", (first[-1]["seconds"] + 0.2) / 60).exit_code == 0
    assert log()[len(first)]["step"] > first[-1]["step"]
    assert_refused(train("--batch-size", 4), "another recipe")


def test_training_can_start_from_a_checkpoint(train):
    assert_refused(train(recipe=RECIPE + 'start_from = "tiny-random"'), "not a model of preset")
    assert train(recipe=RECIPE + 'start_from = "starter"').exit_code == 0
    before, after = (load_model(name).state_dict() for name in ("starter", "run/model.safetensors"))
    for name in before:
        torch.testing.assert_close(after[name], before[name], atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"starter"', '"paper"', "cannot be trained"),
        ("batch_size = 2", "batch_size = 3", "even"),
        ("batch_size", "batchsize", "batchsize"),
        ("[560]", "[500]", "multiple of 80"),
        ("held_out_speakers = 2", "held_out_speakers = 3", "Give at least 5"),
        ("= [0.6]", "0.6", "line 5"),
    ],
)
def test_a_bad_recipe_names_its_fault(train, tmp_path, old, new, cause):
    assert_refused(train(recipe=RECIPE.replace(old, new)), cause)
    assert not (tmp_path / "run").exists()


def test_a_reference_never_overlaps_its_target():
    ramp = np.arange(2000, dtype=np.float32).repeat(20)  # each value stands in one place only
    mixer = Mixer(Corpus({"a": ramp}, {}, torch.device("cpu")), seed=0, shares=None)
    batch = mixer.batch(32, 12_800, 125)
    for target, reference, frames in zip(*batch[1:4], strict=True):
        target = target / (target.diff()[:100].abs().sort().values[-2])
        real = reference[-frames * 256 :]
        assert not reference[: -frames * 256].any()
        assert not np.isin(real.round()[[0, -1]], target.round()[40:-40]).any()


def test_the_objective_falls_on_one_batch():
    model = tiny_model(codec="envelope", voice_vector=True, codec_width=32, mel_unit_db=20.0)
    objective = Objective(model, len(TAPES))
    batch = Mixer(Corpus(TAPES, {}, torch.device("cpu")), seed=0, shares=Shares(*[0.3] * 6)).batch(
        4, 8960, 63
    )
    objective.fit_codebooks([batch])
    optimiser, history = torch.optim.Adam(objective.parameters(), 1e-2), []
    for _ in range(30):
        loss, terms = objective(batch, Chunking(560, 2))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        history.append(terms)
    for name in terms:
        assert history[-1][name] < history[0][name], name


def test_muon_takes_the_same_steps_as_pytorchs():
    generator = torch.Generator().manual_seed(0)
    ours, theirs = torch.zeros(24, 8), torch.zeros(24, 8)
    optimisers = [
        Muon([ours], 0.1, 0.1),
        torch.optim.Muon([theirs], 0.1, 0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(24, 8, generator=generator)
        for optimiser in optimisers:
            optimiser.step()
    assert (ours - theirs).norm() < 0.03 * theirs.norm()  # theirs is in bfloat16
