"""Finds the PyTorch model that a bundle was exported from."""

from streamtse.errors import CheckpointError
from streamtse.model.base import Model
from streamtse.model.checkpoints.files import load_model, weights_hash
from streamtse.model.families import config_from
from streamtse.runtime.manifest import Manifest


def source_model(manifest: Manifest, name: str | None = None) -> Model:
    """Load the model that a manifest names, or `name`, and check that it is the bundle's."""
    name = name or manifest.model
    cure = "Give the checkpoint that it was exported from with --model."
    try:
        model = load_model(name)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot load {name}, this bundle's model. {error} {cure}") from error
    same_config = model.config == config_from(manifest.config)
    if not same_config or weights_hash(model) != manifest.weights_sha256:
        raise CheckpointError(f"{name} is not the model in this bundle. {cure}")
    return model
