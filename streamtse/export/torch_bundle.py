"""Writes a bundle for the PyTorch backend: the checkpoint, and the precision of each layer."""

import dataclasses
from pathlib import Path

from streamtse.calibration.plan import Plan
from streamtse.chunking import Chunking, Offline
from streamtse.export.target import Target
from streamtse.model.base import Model
from streamtse.model.checkpoints.files import save_checkpoint
from streamtse.model.codecs.seanet import SeanetDecoder
from streamtse.model.layers.stack import Stack
from streamtse.model.startse.network import StarTSE
from streamtse.runtime.backends.pytorch.loading import manifest_for
from streamtse.runtime.manifest import CHECKPOINT, Manifest


def kernel_parts(model: Model, plan: Plan) -> list[str]:
    """Name the modules that kernels can stand in for: stacks and SEANet, if all in FP16."""
    if not isinstance(model, StarTSE):
        return []
    stacks = [name for name, x in model.named_children() if isinstance(x, Stack)]
    codecs = [name for name, x in model.named_modules() if isinstance(x, SeanetDecoder)]
    return [
        part
        for part in stacks + codecs
        if {kind for name, kind in plan.formats.items() if name.startswith(f"{part}.")} == {"fp16"}
    ]


def write_checkpoint(
    model: Model, chunking: Chunking | Offline, target: Target, plan: Plan, folder: Path
) -> Manifest:
    """Save the model in `folder`, and return its manifest."""
    save_checkpoint(model, folder / CHECKPOINT)
    manifest = manifest_for(model, chunking, plan, target.slots)
    return dataclasses.replace(manifest, gpu=target.gpu, kernel_parts=kernel_parts(model, plan))
