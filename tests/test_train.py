"""`streamtse train`: recipes, data, resuming and several processes."""

import gc
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from support import LAURA, MAN, WOMAN, assert_refused, cli, export, relative_error, weights_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training import log, prepare, train

from streamtse.chunking import Chunking
from streamtse.model.checkpoints.files import load_model
from streamtse.model.families import ALL_PRESETS
from streamtse.train.muon import MuonAdamW
from streamtse.train.recipe import BUILT_IN, load_recipe
from streamtse.train.setup import first_model

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def last_weights(folder):
    return torch.load(Path(folder, "state.pt"), weights_only=True)["objective"]


def test_every_built_in_recipe_is_valid():
    recipes = {path.stem: load_recipe(path.stem) for path in BUILT_IN.iterdir()}
    paper = recipes["paper"]
    assert (paper.start_from, paper.snr_db, paper.references_seconds) == ("lauratse", (0, 5), [5])


def test_the_starter_trains_from_nothing_and_from_its_own_weights():
    assert train(preset="starter", steps=1, output="new", matrix_rate=1e-3).exit_code == 0
    assert load_model("new/model.safetensors").config == ALL_PRESETS["starter"]
    assert train("--start-from", "starter", preset="starter", frozen=["encoder.*"]).exit_code == 0
    before, after = (load_model(name).state_dict() for name in ("starter", "run/model.safetensors"))
    assert {k.split(".")[0] for k in before if not before[k].equal(after[k])} >= {"arlm", "codec"}
    for name in before:
        torch.testing.assert_close(after[name], before[name], atol=0.02 * (name[0] != "e"), rtol=0)
    assert log()[-1]["cpu_seconds"] > 0


def test_runs_of_different_precision_can_share_a_process():
    for precision, said in (("bf16", "bf16"), ("fp32", "no"), ("bf16", "bf16")):
        result = train(steps=1, precision=precision, output=f"run{len([*Path().iterdir()])}")
        assert f"mixed precision: {said}." in result.stdout


def test_a_finished_run_frees_its_folder_without_waiting_for_the_garbage_collector():
    gc.disable()
    try:
        assert [train(steps=steps).exit_code for steps in (1, 2)] == [0, 0]
    finally:
        gc.enable()


def test_a_killed_run_ends_as_an_unbroken_one_does():
    settings = {"steps": 24, "matrix_rate": 1e-3, "chunks_ms": [160, 560], "precision": "bf16"}
    command = [sys.executable, "-m", "streamtse", *prepare(**settings)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if '"step": 4' in line)
        process.kill()
    assert log()[-1]["step"] < 24
    time.sleep(1)  # TensorBoard orders files by the second in their names
    assert "from step 0" not in train(**settings).stdout
    train(output="unbroken", **settings)
    torch.testing.assert_close(last_weights("run"), last_weights("unbroken"), atol=0, rtol=0)
    curves = EventAccumulator("run/tensorboard").Reload()
    assert curves.Scalars("nll/held_out")[-1].step == 24
    assert {"nll/training", "regression/training"} <= set(curves.Tags()["scalars"])
    assert_refused(train("--batch-size", 4, **settings), "other settings for batch_size")


def test_two_processes_learn_from_different_batches():
    launch = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node"]
    command = [sys.executable, "-m", *launch, "2", "-m", "streamtse", *prepare(output="two")]
    said = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert said.count("in 2 process(es)") == 1
    train()
    assert log("two")[0]["loss"] == log()[0]["loss"]  # the first process's first batch
    assert not last_weights("two")["model.task"].equal(last_weights("run")["model.task"])


def test_a_warm_start_from_lauratse_keeps_the_codec_frozen(tmp_path):
    source = weights_file(tmp_path / "laura.safetensors", **LAURA)
    assert train("--start-from", source, preset=None).exit_code == 0
    before, after = load_model(str(source)), load_model("run/model.safetensors")
    assert (after.config.family, after.untrained) == ("startse", False)
    old, new = before.state_dict(), after.state_dict()
    moved = {name.split(".")[0] for name in new if not new[name].equal(old[name])}
    assert moved == {"encoder", "selm", "arlm", "separator", "task"}
    weights_file(source, top_k=2, **LAURA)
    assert_refused(train("--start-from", source, preset=None), "other settings for start_from")


def test_a_libri2mix_list_trains_as_its_speakers_folders_do():
    arguments = prepare(output="listed")
    Path("list.csv").write_text(
        "mixture_ID,source_1_path,source_2_path\n"
        + "".join(
            f"{a}-1-1_{b}-1-1,speech/{a}/a.FLAC,speech/{b}/a.FLAC\n"
            for a, b in ((100, 140), (200, 280), (100, 280))
        )
    )
    arguments[3] = "list.csv"
    cli(*arguments)
    train()
    torch.testing.assert_close(last_weights("listed"), last_weights("run"))


@pytest.mark.parametrize("kind", ["reference", "sequential"])
def test_table_two_trains_and_a_sequential_arlm_cannot_be_exported(kind):
    assert train(tables=f'[model]\narlm_input = "{kind}"', chunks_ms=[160]).exit_code == 0
    assert load_model("run/model.safetensors").config.arlm_input == kind
    if kind == "sequential":  # test_export.py exports the other
        result = export("--model", "run/model.safetensors", "--precision", "fp32", "--gpu", "none")
        assert_refused(result, "cannot be appended to")
        assert not Path("bundle").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"preset": "huge"}, "no preset"),
        ({"batch_size": 3}, "even"),
        ({"batchsize": 2}, "batchsize"),
        ({"chunks_ms": [500]}, "multiple of 80"),
        ({"held_out_speakers": 3}, "Give at least 5"),
        ({"minutes": 1}, "either minutes or steps"),
        ({"phase": "flc"}, "need start_from"),
        ({"phase": "kmeans"}, "no kmeans phase"),
        ({"rooms": "rooms"}, "rooms need a share"),
        ({"noise": "nowhere", "tables": "[shares]\nnoisy = 0.5"}, "no folder nowhere"),
        ({"start_from": "starter"}, "does not fit"),
        ({"frozen": ["decoder.*"]}, "No weight's name matches"),
        ({"tables": "[loss_weights]\nmse = 1"}, "no term mse"),
        ({"tables": "[model]\nwidth = 1"}, "cannot set width"),
        ({"tables": "[model"}, "Cannot use the recipe"),
    ],
)
def test_a_bad_recipe_names_its_fault_and_writes_nothing(changes, cause):
    assert_refused(train(**changes), cause)
    assert not Path("run").exists()


def test_a_grown_starter_fits_the_package_and_starts_out_like_its_source():
    grown, source = first_model(load_recipe("starter-gpu")), load_model("starter")
    assert 2 * sum(x.numel() for x in grown.state_dict().values()) < 8e6
    assert len(grown.arlm.layers) > len(source.arlm.layers)
    mixture = torch.tensor((WOMAN + MAN)[None, : 4 * 8960])
    reference = source.padded_reference(torch.tensor(WOMAN[None, -32_000:]))
    tokens = torch.zeros(1, 4 * 14, 2, dtype=torch.long)
    with torch.no_grad():
        found, expected = (
            x(mixture, *reference, tokens, Chunking(560, 2.4)).latents for x in (grown, source)
        )
    assert relative_error(found.numpy(), expected.numpy()) < 0.05


def test_muon_takes_the_same_steps_as_pytorchs():
    generator = torch.Generator().manual_seed(0)
    ours, theirs = torch.zeros(24, 8), torch.zeros(24, 8)
    optimisers = [
        MuonAdamW([{"params": [ours], "muon": True}], 0.1, weight_decay=0.1),
        torch.optim.Muon([theirs], 0.1, 0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(24, 8, generator=generator)
        for optimiser in optimisers:
            optimiser.step()
    assert (ours - theirs).norm() < 0.03 * theirs.norm()  # theirs is in bfloat16
