"""Writes the `startse-mimi` that ships in the package, which shares the package's starter.

python tools/ship_mimi.py CHECKPOINT    # from `streamtse train startse-mimi`, on that starter
python tools/ship_mimi.py               # keep the shipped weights, after the starter changed
"""

import json
import sys
from pathlib import Path

import safetensors.torch

from streamtse.model.base import Model
from streamtse.model.checkpoints.files import (
    FILTER_WEIGHTS,
    load_checkpoint,
    random_model,
    save_without_starter,
)
from streamtse.model.families import config_from
from streamtse.starter import MIMI_CHECKPOINT, STARTER_CHECKPOINT


def on_the_new_starter() -> Model:
    """Join the shipped weights to a starter that they were not trained on."""
    starter = load_checkpoint(STARTER_CHECKPOINT)
    with safetensors.safe_open(MIMI_CHECKPOINT, "pt") as file:
        config = config_from(json.loads(file.metadata()["streamtse"])["config"])
    model = random_model(config.built_on(starter.config)[0])
    own = safetensors.torch.load_file(MIMI_CHECKPOINT)
    model.load_state_dict(own | starter.state_dict(prefix=FILTER_WEIGHTS))
    return model


if __name__ == "__main__":
    chosen = load_checkpoint(Path(sys.argv[1])) if sys.argv[1:] else on_the_new_starter()
    save_without_starter(chosen, MIMI_CHECKPOINT)
