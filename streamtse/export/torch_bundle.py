"""Writes a bundle for the PyTorch backend: the checkpoint, and the precision of each layer."""

import dataclasses
from pathlib import Path

from streamtse.calibration.plan import Plan
from streamtse.chunking import Chunking, Offline
from streamtse.export.target import Target
from streamtse.model.base import Model
from streamtse.model.checkpoints.files import save_checkpoint
from streamtse.runtime.backends.pytorch.loading import manifest_for
from streamtse.runtime.manifest import CHECKPOINT, Manifest


def write_checkpoint(
    model: Model, chunking: Chunking | Offline, target: Target, plan: Plan, folder: Path
) -> Manifest:
    """Save the model in `folder`, and return its manifest."""
    save_checkpoint(model, folder / CHECKPOINT)
    manifest = manifest_for(model, chunking, plan, target.slots)
    return dataclasses.replace(manifest, gpu=target.gpu)
