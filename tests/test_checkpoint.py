import json

import pytest
import safetensors.torch
import torch
from support import tiny_model, weights_file

from streamtse import CheckpointError
from streamtse.model.checkpoints.files import load_model, weights_hash


def test_round_trip_keeps_config_and_weights(tmp_path):
    loaded = load_model(str(weights_file(tmp_path / "a.safetensors", history="none")))
    assert loaded.config == tiny_model(history="none").config
    assert weights_hash(loaded) == weights_hash(tiny_model())


def rewrite(path, change):
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["streamtse"])
    tensors = safetensors.torch.load(path.read_bytes())
    change(header, tensors)
    path.write_bytes(safetensors.torch.save(tensors, {"streamtse": json.dumps(header)}))


def test_a_config_that_lacks_the_optional_switches_opens(tmp_path):
    path = weights_file(tmp_path / "a.safetensors")
    rewrite(path, lambda x, _: [x["config"].pop(key) for key in ("refiner_width", "arlm_input")])
    assert load_model(str(path)).config == tiny_model().config


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda header, _: header.update(format_version=2), "Upgrade streamtse"),
        (lambda header, _: header["config"].update(colour=1), "colour"),
        (lambda header, _: header["config"].update(history="two"), "history"),
        (lambda header, _: header["config"]["selm"].update(heads=0), "heads"),
        (lambda _, tensors: tensors.pop("task"), "task"),
        (lambda _, tensors: tensors.update(task=torch.zeros(3)), "task"),
    ],
)
def test_a_wrong_checkpoint_names_its_fault(tmp_path, change, cause):
    path = weights_file(tmp_path / "a.safetensors")
    rewrite(path, change)
    with pytest.raises(CheckpointError, match=cause):
        load_model(str(path))


def test_pickles_and_cut_files_are_refused(tmp_path):
    path = weights_file(tmp_path / "a.safetensors")
    path.write_bytes(path.read_bytes()[:-9])
    torch.save(tiny_model().state_dict(), tmp_path / "b.pth")
    for file in (path, tmp_path / "b.pth"):
        with pytest.raises(CheckpointError, match="not a streamtse checkpoint"):
            load_model(str(file))
