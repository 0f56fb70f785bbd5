"""Saves and loads checkpoints, each a safetensors file with a versioned config in its metadata."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from streamtse.errors import CheckpointError
from streamtse.io.files import staged
from streamtse.model.base import Config, Model
from streamtse.model.families import ALL_PRESETS, config_from, network_for
from streamtse.starter import MIMI_CHECKPOINT, STARTER_CHECKPOINT

FORMAT_VERSION = 1
SHIPPED_MODELS = {"starter": STARTER_CHECKPOINT, "startse-mimi": MIMI_CHECKPOINT}
RANDOM_MODELS = {
    f"{name}-random": x for name, x in ALL_PRESETS.items() if name not in SHIPPED_MODELS
}
NAMED_MODELS = (*SHIPPED_MODELS, "lauratse", *RANDOM_MODELS)
FILTER_WEIGHTS = "filter."


def random_model(config: Config, seed: int = 0) -> Any:
    """Build a model with seeded random weights, leaving the global random state as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return network_for(config).eval()


def save_checkpoint(model: Model, path: Path, dtype: torch.dtype = torch.float32) -> None:
    """Write a model's config and its weights, as `dtype`, to `path` in one atomic step."""
    _write(model, model.state_dict(), path, dtype)


def save_without_starter(model: Model, path: Path) -> None:
    """Write a model whose filter is this release's starter, leaving that out, as the package does.

    Such a file opens only beside that starter, so users' checkpoints never take this form.
    """
    starter = weights_hash(load_checkpoint(STARTER_CHECKPOINT))
    if weights_hash(model.get_submodule(FILTER_WEIGHTS[:-1])) != starter:
        raise CheckpointError("This model's filter is not the starter. Train it on the starter.")
    own = {k: x for k, x in model.state_dict().items() if not k.startswith(FILTER_WEIGHTS)}
    _write(model, own, path, torch.float16, starter_sha256=starter)


def _write(
    model: Model, weights: dict[str, Tensor], path: Path, dtype: torch.dtype, **facts: str
) -> None:
    config = dataclasses.asdict(model.config)
    header = {"format_version": FORMAT_VERSION, "config": config, "untrained": model.untrained}
    header |= facts
    tensors = {name: x.to("cpu", dtype).contiguous() for name, x in weights.items()}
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
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if "starter_sha256" in header:
                weights |= _starter_weights(path, header["starter_sha256"])
            model.load_state_dict(weights)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(
            f"{path} is damaged or is not a streamtse checkpoint ({' '.join(str(error).split())}). "
            "Use a .safetensors file from `streamtse train` or `streamtse import`."
        ) from error
    return model


def _starter_weights(path: Path, sha256: str) -> dict[str, Tensor]:
    starter = load_checkpoint(STARTER_CHECKPOINT)
    if weights_hash(starter) != sha256:
        raise CheckpointError(
            f"{path} was copied from a release with another starter, which it needs. Install that "
            "release, or use --model startse-mimi."
        )
    return starter.state_dict(prefix=FILTER_WEIGHTS)


def load_model(name: str) -> Model:
    """Load one of NAMED_MODELS, or a checkpoint file."""
    if name in RANDOM_MODELS:
        return random_model(RANDOM_MODELS[name])
    if name == "lauratse":
        from streamtse.model.checkpoints.hub import released_lauratse

        return load_checkpoint(released_lauratse())
    path = SHIPPED_MODELS.get(name, Path(name))
    if not path.is_file():
        raise CheckpointError(
            f"There is no model or checkpoint file {name}. "
            f"Choose {', '.join(NAMED_MODELS)} or the path of a .safetensors checkpoint."
        )
    return load_checkpoint(path)


def weights_hash(model: nn.Module) -> str:
    """Return the SHA-256 of the weights and their names, by which a bundle knows its model."""
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(name.encode())
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()
