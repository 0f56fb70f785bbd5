"""A few synthetic speakers, and small recipes for them."""

import json
from pathlib import Path

import soundfile
from support import cli

from streamtse.calibration.voices import babble

TAPES = {str(pitch): babble(48_000, pitch, pitch) for pitch in (100, 140, 200, 280)}
RECIPE = {
    "preset": "tiny",
    "steps": 2,
    "batch_size": 2,
    "crops_seconds": [0.6],
    "references_seconds": [1.0],
    "other_rate": 2e-3,
    "held_out_speakers": 2,
    "held_out_batches": 1,
}


def prepare(tables="", output="run", **changes):
    """Write speech and a recipe in the current folder, and return the command's arguments."""
    for name, tape in TAPES.items():
        Path("speech", name).mkdir(parents=True, exist_ok=True)
        soundfile.write(f"speech/{name}/a.FLAC", tape, 16_000)
    lines = (f"{k} = {json.dumps(x)}\n" for k, x in (RECIPE | changes).items() if x is not None)
    Path("recipe.toml").write_text("".join(lines) + tables)
    return ["train", "recipe.toml", "--speech", "speech", "-o", output]


def train(*options, **changes):
    return cli(*prepare(**changes), *options)


def log(folder="run"):
    return [json.loads(line) for line in Path(folder, "log.jsonl").read_text().splitlines()]
