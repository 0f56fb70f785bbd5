"""Exports a model as a bundle, which appears only once it has matched PyTorch."""

import dataclasses
from pathlib import Path

import torch
from tqdm import tqdm

from streamtse.calibration.plan import Plan, calibrate
from streamtse.chunking import Chunking, DynamicAxis, Offline
from streamtse.export.availability import REQUIREMENTS
from streamtse.export.kernel_choice import Say, choose_kernels
from streamtse.export.lowering.fused_operators import write_weights
from streamtse.export.lowering.lower import lower
from streamtse.export.onnx.interface import describe
from streamtse.export.onnx.partition import Call, kernel_nodes, split_at_kernels, split_decode_step
from streamtse.export.onnx.trace import trace
from streamtse.export.onnx.weights import WeightsFile
from streamtse.export.parity.compare import compare
from streamtse.export.target import CPU_SLOTS, Target
from streamtse.export.tensorrt.engine_builder import choose_library
from streamtse.export.tensorrt.gpu_build import build_for, device_for
from streamtse.export.torch_bundle import write_checkpoint
from streamtse.io.files import staged
from streamtse.kernels.triton.compiler import has_triton
from streamtse.kernels.triton.parts import kernel_parts
from streamtse.model.base import Model
from streamtse.model.checkpoints.files import NAMED_MODELS, load_model, weights_hash
from streamtse.model.checkpoints.hub import LICENCE
from streamtse.model.families import ALL_PRESETS
from streamtse.model.steps import Steps
from streamtse.runtime.backends.cuda.tensorrt_library import RTX
from streamtse.runtime.backends.registry import load_backend, require_onnxruntime
from streamtse.runtime.manifest import Manifest, TensorSpec, check_replaceable
from streamtse.runtime.tensor_spec import with_slots


def export_bundle(
    model_name: str,
    folder: Path,
    chunk_ms: int | None,
    target: Target,
    say: Say,
    context_seconds: float | None = None,
    speech: Path | None = None,
) -> None:
    """Calibrate, export and check a model, then move the finished bundle to `folder`.

    `chunk_ms` is None for an offline bundle, `say` is given each report, and `speech` is a file or
    folder to calibrate on.
    """
    check_replaceable(folder)
    device = device_for(target)
    if device is None and target.backend != "torch":
        require_onnxruntime()
    # What is missing is named before the slow part.
    if device:
        REQUIREMENTS[target.backend](device)
    if target.gpu and target.backend == "tensorrt":
        # TensorRT-RTX supports INT8 for weights only.
        is_rtx = choose_library(target.gpu, target.opset) == RTX
        target = dataclasses.replace(target, weight_only=is_rtx)
    if preset := ALL_PRESETS.get(model_name.removesuffix("-random")):
        preset.chunking(chunk_ms, context_seconds)  # refuse before the download, or the wait
    if model_name == "lauratse":
        say(LICENCE)
    model = load_model(model_name)
    model.config.require_cacheable()
    chunking = model.config.chunking(chunk_ms, context_seconds)
    if model_name not in NAMED_MODELS:
        model_name = str(Path(model_name).resolve())  # so that `verify` finds it from anywhere
    plan = calibrate(model, chunking, target.precision, target.gpu is not None, speech)
    if plan.formats:
        say(plan.text())
    with staged(folder) as draft:
        check_replaceable(folder)  # Again, as `staged` notices only what is saved from now on.
        draft.mkdir()
        write = write_checkpoint if target.backend == "torch" else _write_graphs
        manifest = dataclasses.replace(
            write(model, chunking, target, plan, draft),
            model=model_name,
            weights_sha256=weights_hash(model),
            precision=target.precision,
            max_streams=target.max_streams,
            fixed_batch=target.gpu is not None,
            higher_precision_layers=plan.higher_precision_layers(),
        ).write(draft)
        if target.gpu:
            manifest = build_for(draft, manifest, target)
        backend = load_backend(draft, "cuda" if device else "cpu", torch.get_num_threads())
        report = compare(model, backend, save_in=draft if target.gpu else None)
        say(report.text())
        report.require_pass()
        manifest = manifest.write(draft)
        if device:
            del backend  # frees the card for the trial
            choose_kernels(draft, manifest, device, say)
        elif target.gpu:
            say("Not yet run on a GPU. On the card, run `streamtse build-engines` to check it.")


def _write_graphs(
    model: Model,
    chunking: Chunking | Offline,
    target: Target,
    plan: Plan,
    folder: Path,
) -> Manifest:
    """Write the ONNX graphs and their weights into `folder`, and return their manifest."""
    steps = lower(model, chunking, target, plan)
    manifest, outputs = describe(steps, 1 if steps.sizes else target.slots)
    writer = _GraphWriter(steps, manifest, outputs, target.opset, folder)
    # On the CPU only the decode step gains from a batch, as it is bound by reading the weights.
    one_slot = {name: with_slots(spec, 1) for name, spec in manifest.tensors.items()}
    for graph in (bar := tqdm(manifest.graphs, "Exporting", unit="graph", disable=None)):
        bar.set_postfix_str(graph)
        tensors = manifest.tensors if target.gpu else one_slot
        writer.write(graph, graph, tensors, manifest.sizes_at(2))
    batched = {}
    unfused_step = "selm_step" in manifest.graphs and "selm_step" not in writer.calls
    if manifest.slots > 1 and unfused_step and not target.gpu:
        batched["selm_step"] = "selm_step_batch"
        any_slots = {
            name: dataclasses.replace(spec, dynamic_axis=DynamicAxis(0, "slots"))
            for name, spec in one_slot.items()
        }
        writer.write("selm_step", batched["selm_step"], any_slots, {"slots": CPU_SLOTS})
    fused = None
    if writer.calls:
        fused = write_weights(model, steps, plan.formats, writer.calls, folder)
    manifest = dataclasses.replace(
        manifest, gpu=target.gpu, opset=target.opset, batched=batched, fused=fused
    )
    if target.gpu and has_triton() and (parts := kernel_parts(model, steps, plan.formats)):
        from streamtse.export.kernel_graphs import write_kernel_graphs

        manifest = dataclasses.replace(manifest, kernel_parts=parts)
        kernels = write_kernel_graphs(model, steps, manifest, writer.save, folder)
        manifest = dataclasses.replace(manifest, gpu_kernels=kernels)
    return manifest


class _GraphWriter:
    """Exports steps into a folder. `calls` lists what runs each graph that has fused kernels."""

    def __init__(
        self,
        steps: Steps,
        manifest: Manifest,
        outputs: dict[str, list[str]],
        opset: int,
        folder: Path,
    ) -> None:
        self._steps, self._graphs, self._outputs = steps, manifest.graphs, outputs
        self._opset, self.save = opset, WeightsFile(folder).save
        self.calls: dict[str, list[Call]] = {}

    def write(
        self, graph: str, name: str, tensors: dict[str, TensorSpec], largest_sizes: dict[str, int]
    ) -> None:
        """Save `graph` as `name`, with its inputs shaped as in `tensors`."""
        spec, step, save = self._graphs[graph], getattr(self._steps, graph), self.save
        inputs = {key: tensors[key] for key in spec.inputs}
        model = trace(step, inputs, self._outputs[graph], self._opset, largest_sizes)
        if not kernel_nodes(model):
            save(model, name)
        elif graph.endswith("_step"):
            self.calls[graph] = split_decode_step(model, name, save)
        else:
            self.calls[graph] = split_at_kernels(model, name, spec.in_place, save)
