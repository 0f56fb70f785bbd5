"""Compares the cached, chunked runtime with PyTorch's whole-sequence forward.

One different token changes all that follow it, so PyTorch is teacher-forced on the tokens that the
runtime chose. If PyTorch would have chosen the same token at every frame, then running each on its
own tokens would give the same result too.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streamtse.calibration.voices import synthetic_case
from streamtse.export.lowering.fused_operators import stored_values
from streamtse.export.parity.recording import (
    EXPECTED,
    Recording,
    chunks_of,
    record,
    stage_row,
    stage_rows,
    whole_chunks_row,
)
from streamtse.export.parity.report import TOLERANCES, Report, Row, relative_error
from streamtse.model.base import Model
from streamtse.model.cache.sequence import Prefix
from streamtse.runtime.audio.samples import Samples
from streamtse.runtime.backends.base import Array, Backend
from streamtse.runtime.manifest import Manifest
from streamtse.runtime.voice import Voice

CHUNKS_AFTER_WRAP = 3
OFFLINE_SAMPLES = 64_000


def compare(
    model: Model,
    backend: Backend,
    case: tuple[Samples, Samples] | None = None,
    save_in: Path | None = None,
) -> Report:
    """Run audio through a backend until after its context is full, and check each stage.

    `case` is a mixture and a reference, synthetic by default. With `save_in`, PyTorch's outputs are
    saved in that folder, for `check_against_saved`.
    """
    manifest, limit = backend.manifest, TOLERANCES[backend.manifest.precision]
    if manifest.chunk_ms:
        samples = (manifest.chunking.blocks + CHUNKS_AFTER_WRAP) * manifest.chunking.samples
    else:
        samples = min(manifest.offline.segment_samples, OFFLINE_SAMPLES)
    mixture, reference = case or synthetic_case(samples)
    mixture = np.resize(mixture, samples)
    found, chunks = record(backend, mixture, reference), chunks_of(manifest, mixture)
    voice = torch.tensor(Voice(reference).samples[None, -manifest.reference_samples :])
    mixture_batch = torch.tensor(mixture[None])
    tokens = {name: x for name, x in found.items() if name.endswith("tokens")}
    generated = {name: torch.tensor(x) for name, x in tokens.items()}
    with torch.inference_mode():
        stages, prefixes = model.expected(mixture_batch, voice, generated, manifest.cut)
        expected: dict[str, Any] = {name: x.numpy() for name, x in stages.items()} | tokens
        expected["output"] = _decoded(model, manifest, expected, mixture_batch)
        decoded = _decoded(model, manifest, found, mixture_batch)
    if save_in:
        np.savez(save_in / EXPECTED, mixture=mixture, reference=reference, **expected)

    *rows, end_to_end = stage_rows(manifest, found, expected)
    if prefixes:
        rows.insert(0, Row("enrolment: cached values", [_enrolment_error(found, prefixes)], limit))
    if manifest.chunk_ms:
        first = [x[:, : chunks.shape[1]] for x in (found["output"], decoded)]
        rows.append(Row("codec alone: first chunk", [relative_error(*first)], limit))
    rows.append(stage_row(manifest, "codec alone: samples", found["output"], decoded, len(chunks)))
    rows.append(end_to_end)
    if backend.replays or manifest.fused:
        rows.append(whole_chunks_row(backend, mixture, reference, found))
    return Report(manifest.precision, backend.description, rows)


def _decoded(model: Model, manifest: Manifest, stages: Recording, mixture: Tensor) -> Array:
    tensors = {name: torch.tensor(x) for name, x in stages.items()}
    return model.decode_stages(tensors, mixture, manifest.cut).numpy()


def _enrolment_error(found: Recording, prefixes: Mapping[str, Prefix]) -> float:
    """Return the largest error, over all layers, of the values that enrolment cached."""
    errors = []
    for name, prefix in prefixes.items():
        for layer, (_, value) in enumerate(prefix.layers):
            unpadded = np.s_[:, :, value.shape[2] - int(prefix.length) : value.shape[2]]
            ours = found.get(f"{name}.{layer}.value.start")
            if ours is None:
                ours = stored_values(found[f"{name}.{layer}.records.start"], value.shape[3])
            errors.append(relative_error(ours[unpadded], value.numpy()[unpadded]))
    return float(np.max(errors))
