"""Saves and loads checkpoints, each a safetensors file with a versioned config in its metadata."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from streamtse.errors import CheckpointError
from streamtse.io.files import staged
from streamtse.model.base import Config, Model
from streamtse.model.families import ALL_PRESETS, config_from, network_for
from streamtse.starter import STARTER_CHECKPOINT

FORMAT_VERSION = 1
RANDOM_MODELS = {f"{name}-random": x for name, x in ALL_PRESETS.items() if name != "starter"}
NAMED_MODELS = ("starter", "lauratse", *RANDOM_MODELS)


def random_model(config: Config, seed: int = 0) -> Any:
    """Build a model with seeded random weights, leaving the global random state as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return network_for(config).eval()


def save_checkpoint(model: Model, path: Path, dtype: torch.dtype = torch.float32) -> None:
    """Write a model's config and its weights, as `dtype`, to `path` in one atomic step."""
    config = dataclasses.asdict(model.config)
    header = {"format_version": FORMAT_VERSION, "config": config, "untrained": model.untrained}
    tensors = {name: x.to("cpu", dtype).contiguous() for name, x in model.state_dict().items()}
    with staged(path) as draft:
        draft.write_bytes(safetensors.torch.save(tensors, {"streamtse": json.dumps(header)}))


def load_checkpoint(path: Path) -> Model:
    """Read a model from a checkpoint. Raise `CheckpointError` if it is damaged or too new."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["streamtse"])
            if header["format_version"] > FORMAT_VERSION:
                raise CheckpointError(
                    f"{path} has checkpoint format {header['format_version']}, but this release "
                    f"reads up to {FORMAT_VERSION}. Upgrade streamtse."
                )
            model = random_model(config_from(header["config"]))
            model.untrained = header.get("untrained", False)
            model.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(
            f"{path} is damaged or is not a streamtse checkpoint ({' '.join(str(error).split())}). "
            "Use a .safetensors file from `streamtse train` or `streamtse import`."
        ) from error
    return model


def load_model(name: str) -> Model:
    """Load `starter`, `lauratse`, a seeded preset such as `paper-random`, or a checkpoint file."""
    if name in RANDOM_MODELS:
        return random_model(RANDOM_MODELS[name])
    if name == "lauratse":
        from streamtse.model.checkpoints.hub import released_lauratse

        return load_checkpoint(released_lauratse())
    path = STARTER_CHECKPOINT if name == "starter" else Path(name)
    if not path.is_file():
        raise CheckpointError(
            f"There is no model or checkpoint file {name}. "
            f"Choose {', '.join(NAMED_MODELS)} or the path of a .safetensors checkpoint."
        )
    return load_checkpoint(path)


def weights_hash(model: Model) -> str:
    """Return the SHA-256 of the weights and their names, by which a bundle knows its model."""
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(name.encode())
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()
