"""Builds and checks the parts of a bundle that are specific to one GPU. It needs no PyTorch."""

import dataclasses
import shutil
from pathlib import Path

from streamtse.errors import SettingError
from streamtse.export.kernel_choice import Say, choose_kernels
from streamtse.export.parity.recording import check_against_saved
from streamtse.export.target import IN_PLACE_OPSET, Target, local_device
from streamtse.export.tensorrt.engine_builder import build_engines
from streamtse.io.files import staged
from streamtse.kernels.triton.compiler import has_triton, source_hash, write_cubins
from streamtse.runtime.backends.cuda import ENTRY
from streamtse.runtime.backends.cuda.device import Device
from streamtse.runtime.backends.cuda.kernel_runner import with_subgraphs
from streamtse.runtime.backends.cuda.onnx_runner import has_cuda_provider
from streamtse.runtime.manifest import BUILT, Manifest, check_replaceable, read_manifest


def build_for(folder: Path, manifest: Manifest, target: Target) -> Manifest:
    """Build the engines and kernels for `target` in `folder`, and write the updated manifest."""
    assert target.gpu is not None
    if target.backend == "torch":  # which compiles its kernels as it loads
        return dataclasses.replace(manifest, gpu=target.gpu, kernels_chosen_on=None).write(folder)
    if target.backend == "tensorrt" and manifest.opset < IN_PLACE_OPSET:
        manifest = _with_copied_caches(manifest)
    kernels, engines, parts = manifest.gpu_kernels, None, set()
    kernels = kernels and dataclasses.replace(kernels, compiled={})
    # Kernels are used only once they have been tried on the card, so only there are they compiled.
    if kernels and device_for(target) and has_triton() and kernels.source_hash == source_hash():
        kernels = write_cubins(kernels, target.gpu, folder)
        parts = {part for split in kernels.graphs.values() for part in split.parts}
    if target.backend == "tensorrt":
        split = kernels.graphs if kernels and parts else {}
        engines = build_engines(folder, with_subgraphs(manifest, split), target.gpu)
    return dataclasses.replace(
        manifest,
        backend=target.backend,
        gpu=target.gpu,
        engines=engines,
        gpu_kernels=kernels,
        kernel_parts=sorted(parts),
        kernels_chosen_on=None,
    ).write(folder)


def _with_copied_caches(manifest: Manifest) -> Manifest:
    """Make each KV cache an output that is copied back, in place of one updated in place.

    TensorRT lets an output share an input's buffer only through TensorScatter, which old opsets
    lack.
    """
    graphs, tensors = dict(manifest.graphs), dict(manifest.tensors)
    for name, spec in manifest.graphs.items():
        graphs[name] = dataclasses.replace(spec, updates=spec.updates | spec.in_place, in_place={})
        tensors |= {output: tensors[cache] for output, cache in spec.in_place.items()}
    return dataclasses.replace(manifest, graphs=graphs, tensors=tensors)


def device_for(target: Target) -> Device | None:
    """Return the local GPU if it can run what was built for `target`, or else None."""
    device = local_device()
    has_library = target.backend != "onnx" or has_cuda_provider()
    return device if device and device.architecture == target.gpu and has_library else None


def rebuild(folder: Path, gpu: str | None, say: Say) -> None:
    """Replace a GPU bundle's engines and kernels, by default with ones for the local card."""
    manifest = read_manifest(folder, check_built=False)
    if manifest.gpu is None:
        raise SettingError(f"{folder} is for the CPU. Run `export-engines --backend tensorrt`.")
    kind = "torch" if manifest.backend == "torch" else "tensorrt"
    target = Target(kind, gpu or Device(0).architecture, manifest.precision)
    if kind == "tensorrt" and target.opset < manifest.opset:
        raise SettingError(
            f"{target.gpu} needs graphs of its own. Run `export-engines --backend onnx --gpu "
            f"{target.gpu}`, and then this command on that bundle."
        )
    check_replaceable(folder)
    with staged(folder) as draft:
        shutil.copytree(
            folder, draft, ignore=lambda _, names: [n for n in names if n.endswith(BUILT)]
        )
        manifest = build_for(draft, manifest, target)
        if device := device_for(target):
            backend = ENTRY.load(draft, manifest, device.index, 1)
            report = check_against_saved(backend, draft)
            say(report.text())
            report.require_pass()
            del backend  # frees the card for the trial
            choose_kernels(draft, manifest, device, say)
        else:
            say(f"The bundle has not been run: there is no {target.gpu} card here.")
