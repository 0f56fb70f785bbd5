"""Builds the PyTorch backend from a bundle's checkpoint and the choices in its manifest."""

import copy
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from streamtse.calibration.audit import quantisable_layers
from streamtse.calibration.plan import Plan
from streamtse.chunking import Chunking, Offline
from streamtse.errors import BackendError
from streamtse.export.lowering.lower import narrowed_for_gpu
from streamtse.export.onnx.interface import describe
from streamtse.kernels.triton.compiler import has_triton
from streamtse.kernels.triton.parts import kernel_parts
from streamtse.model.base import Model
from streamtse.model.cache.ring import CachedAttention
from streamtse.model.checkpoints.files import load_checkpoint
from streamtse.model.families import steps_for
from streamtse.model.steps import Steps
from streamtse.runtime.backends.cuda.device import Device
from streamtse.runtime.backends.pytorch.backend import TorchBackend
from streamtse.runtime.backends.pytorch.cards import torch_device
from streamtse.runtime.manifest import CHECKPOINT, Manifest

if TYPE_CHECKING:
    from streamtse.kernels.triton.launcher import Launcher


class FixedRows(CachedAttention):
    """KV caches that always have their largest size, so that a decode step can be captured."""

    fixed_rows = True


def mixed_steps(model: Model, chunking: Chunking | Offline, plan: Plan) -> Steps:
    """Return the steps of a copy of `model`, with each layer in the plan's precision."""
    model = narrowed_for_gpu(model, plan) if plan.formats else copy.deepcopy(model)
    return steps_for(model, chunking, FixedRows)


def manifest_for(model: Model, chunking: Chunking | Offline, plan: Plan, slots: int) -> Manifest:
    """Describe the buffers, graphs and precisions of `model` on this backend."""
    steps = mixed_steps(model, chunking, plan)
    return dataclasses.replace(
        describe(steps, 1 if steps.sizes else slots)[0],
        backend="torch",
        precision="fp16" if plan.formats else "fp32",
        higher_precision_layers=plan.higher_precision_layers(),
        fixed_batch=True,
        kernel_parts=kernel_parts(model, steps, plan.formats),
    )


def backend_for(
    model: Model, manifest: Manifest, device: torch.device, launcher: "Launcher | None" = None
) -> TorchBackend:
    """Put `model` on `device`. Given a `launcher`, the manifest's `kernel_parts` run as kernels."""
    plan = Plan()
    if manifest.precision == "fp16":
        plan.formats = dict.fromkeys(quantisable_layers(model), "fp16")
        plan.formats |= manifest.higher_precision_layers
    steps, parts = mixed_steps(model, manifest.cut, plan).to(device), []
    if launcher:
        from streamtse.kernels.triton.small_operators import fuse_small_operators
        from streamtse.kernels.triton.steps import use_kernels

        use_kernels(steps, model, parts := manifest.kernel_parts, launcher)
        fuse_small_operators(steps, launcher)
    return TorchBackend(steps, manifest, replays=device.type == "cuda", kernel_parts=parts)


def load(folder: Path, manifest: Manifest, index: int | None) -> TorchBackend:
    """Load a bundle on the GPU `index`, or on the CPU if that is None."""
    card, launcher = None if index is None else Device(index), None
    device = torch_device(card)
    if card and manifest.precision == "fp32":
        torch.backends.cudnn.allow_tf32 = False  # PyTorch has no switch narrower than the process
    if card and manifest.kernel_parts and manifest.kernels_chosen_on == card.name:
        if not has_triton():
            raise BackendError(f"The kernels of {folder} need Triton. Run: pip install triton")
        from streamtse.kernels.triton.launcher import Launcher

        launcher = Launcher(card.architecture)
    return backend_for(load_checkpoint(folder / CHECKPOINT), manifest, device, launcher)
