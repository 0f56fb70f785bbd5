"""Exports a model as a bundle, which appears only once it has matched PyTorch."""

import json
from pathlib import Path

import torch
from tqdm import tqdm

from streamtse.chunking import Chunking
from streamtse.errors import SettingError
from streamtse.export.interface import describe
from streamtse.export.lowering import lower
from streamtse.export.parity import Report, compare
from streamtse.export.trace import trace
from streamtse.export.weights import WeightsFile
from streamtse.files import staged
from streamtse.model.checkpoint import NAMED_MODELS, load_model, weights_hash
from streamtse.model.startse import StarTSE
from streamtse.runtime.backends.choice import load_backend
from streamtse.runtime.manifest import MANIFEST


def export_bundle(
    model_name: str, folder: Path, chunk_ms: int = 560, precision: str = "int8",
    context_seconds: float | None = None,
) -> Report:  # fmt: skip
    _check_replaceable(folder)
    model = load_model(model_name)
    if context_seconds is None:
        context_seconds = max(model.config.context_seconds, chunk_ms / 1000)
    chunking = Chunking(chunk_ms, context_seconds)
    if Path(model_name).is_file() and model_name not in NAMED_MODELS:
        model_name = str(Path(model_name).resolve())  # so that `verify` finds it from anywhere
    with staged(folder) as draft:
        draft.mkdir()
        _write_graphs(model, model_name, chunking, precision, draft)
        report = compare(model, load_backend(draft, "auto", None))
        report.require_pass()
    return report


def _write_graphs(
    model: StarTSE, model_name: str, chunking: Chunking, precision: str, folder: Path
) -> None:
    steps = lower(model, chunking, precision)
    manifest, outputs = describe(steps, model_name, weights_hash(model), precision)
    weights = WeightsFile(folder)
    for graph, spec in (
        bar := tqdm(manifest.graphs.items(), "Exporting", unit="graph", disable=None)
    ):
        bar.set_postfix_str(graph)
        inputs = {
            name: torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype))
            for name, tensor in manifest.buffers([graph]).items()
            if name in spec.inputs
        }
        weights.save(trace(steps, graph, inputs, outputs[graph]), graph)
    manifest.write(folder)


def _check_replaceable(folder: Path) -> None:
    """An export replaces its whole folder, so the folder may hold nothing but an old bundle."""
    if not folder.exists():
        return
    if not folder.is_dir() or folder.samefile(Path.cwd()):
        raise SettingError(f"{folder} cannot be replaced by a bundle. Name a new folder with -o.")
    try:
        ours = {MANIFEST, *json.loads((folder / MANIFEST).read_bytes())["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        ours = set()
    if others := sorted({path.name for path in folder.iterdir()} - ours):
        raise SettingError(
            f"{folder} holds {others[0]}, which no bundle's manifest lists. "
            "Remove the folder, or name another with -o."
        )
