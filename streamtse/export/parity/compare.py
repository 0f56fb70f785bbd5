"""Compares the cached, chunked runtime with PyTorch's whole-sequence forward.

One flipped token changes all that follows it, so PyTorch is teacher-forced on the tokens that the
runtime chose. If it would have chosen the same at every frame, the two free runs are equal too.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from streamtse.calibration.voices import synthetic_case
from streamtse.chunking import CODEC_HOP, MEL_HOP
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
from streamtse.model.bandsplit.network import BandSplit
from streamtse.model.codecs.level import levelled_segment
from streamtse.model.gentse.network import STAGES, GenTSE
from streamtse.model.lauratse.network import LauraOutputs, LauraTSE
from streamtse.model.startse.network import Enrolment
from streamtse.model.startse.parts import Model
from streamtse.runtime.audio.samples import Samples
from streamtse.runtime.backends.base import Array, Backend
from streamtse.runtime.loops.chunk_loop import pad_reference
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
    """Run a (mixture, reference) until after the context is full, and check each stage."""
    manifest, limit = backend.manifest, TOLERANCES[backend.manifest.precision]
    if manifest.chunk_ms:
        samples = (manifest.chunking.blocks + CHUNKS_AFTER_WRAP) * manifest.chunking.samples
    else:
        samples = min(manifest.offline.segment_samples, OFFLINE_SAMPLES)
    mixture, reference = case or synthetic_case(samples)
    mixture = np.resize(mixture, samples)
    found, chunks = record(backend, mixture, reference), chunks_of(manifest, mixture)
    voice = torch.tensor(Voice(reference).samples[None, -manifest.reference_samples :])
    whole = torch.tensor(mixture[None])
    tokens = {name: x for name, x in found.items() if name.endswith("tokens")}
    decoded = None
    with torch.inference_mode():
        outputs = _forward(model, manifest, whole, voice, tokens)
        enrolment = outputs.pop("enrolment", None)
        expected: dict[str, Any] = {name: x.numpy() for name, x in outputs.items()} | tokens
        if tokens:
            expected["output"], decoded = (
                _decoded(model, manifest, x, whole) for x in (expected, found)
            )
    if save_in:
        np.savez(save_in / EXPECTED, mixture=mixture, reference=reference, **expected)

    *rows, end_to_end = stage_rows(manifest, found, expected)
    if enrolment:
        rows.insert(0, Row("enrolment: cached values", [_enrolment_error(found, enrolment)], limit))
    if "voice" in expected:
        error = relative_error(found["voice.start"], expected["voice"])
        rows.insert(0, Row("enrolment: embedding", [error], limit))
    if decoded is not None:
        if manifest.chunk_ms:
            first = [x[:, : chunks.shape[1]] for x in (found["output"], decoded)]
            rows.append(Row("codec alone: first chunk", [relative_error(*first)], limit))
        alone = stage_row(manifest, "codec alone: samples", found["output"], decoded, len(chunks))
        rows.append(alone)
    rows.append(end_to_end)
    if backend.replays or manifest.fused:
        rows.append(whole_chunks_row(backend, mixture, reference, found))
    return Report(manifest.precision, backend.description, rows)


def _forward(
    model: Model, manifest: Manifest, mixture: Tensor, voice: Tensor, drawn: Recording
) -> dict[str, Any]:
    tokens = {name: torch.tensor(x) for name, x in drawn.items()}
    if isinstance(model, GenTSE):
        return model(mixture, voice, {x: tokens[f"{x}_tokens"][..., 0] for x in STAGES})._asdict()
    if isinstance(model, LauraTSE):
        return _passages(model, manifest, mixture, voice, tokens["tokens"])._asdict()
    padded, frames = pad_reference(voice[0].numpy(), manifest.reference_samples)
    enrolled = torch.tensor(padded[None]), torch.tensor([frames])
    if isinstance(model, BandSplit):
        embedding = model.enroll(*enrolled)
        output = model(mixture, embedding, manifest.chunking)
        output[:, : manifest.delay_samples] = 0  # from before the stream; never emitted
        return {"voice": embedding, "output": output}
    return model(mixture, *enrolled, tokens["tokens"], manifest.chunking)._asdict()


def _passages(
    model: LauraTSE, manifest: Manifest, mixture: Tensor, reference: Tensor, tokens: Tensor
) -> Any:
    """Run the window that each chunk ends, and keep that chunk's part of it."""
    chunk = manifest.chunking.samples if manifest.chunk_ms else mixture.shape[1]
    window = manifest.chunking.context_samples if manifest.chunk_ms else chunk
    parts = []
    for end in range(chunk, mixture.shape[1] + 1, chunk):
        start = max(end - window, 0)
        spoken = tokens[:, start // CODEC_HOP : end // CODEC_HOP]
        outputs = model(mixture[:, start:end], reference, spoken)
        hops = MEL_HOP, CODEC_HOP, CODEC_HOP
        parts.append([x[:, -(chunk // hop) :] for x, hop in zip(outputs, hops, strict=True)])
    return LauraOutputs(*(torch.cat(x, 1) for x in zip(*parts, strict=True)))


def _decoded(model: Any, manifest: Manifest, stages: Recording, mixture: Tensor) -> Array:
    """As the codec's graphs give it."""
    if manifest.chunk_ms:
        samples = model.decode(torch.tensor(stages["latents"]), mixture, manifest.chunking)
        return F.pad(samples, (manifest.delay_samples, -manifest.delay_samples)).numpy()
    if isinstance(model, GenTSE):
        decoded = model.codec(torch.tensor(stages["acoustic_tokens"][..., 0]))
    else:
        decoded = model.codec.decoder(torch.tensor(stages["latents"]))
    no_overlap = -torch.ones(1, 1)
    return levelled_segment(decoded, mixture, no_overlap, manifest.offline.overlap_samples).numpy()


def _enrolment_error(found: Recording, expected: Enrolment) -> float:
    errors = []
    for name, prefix in (("selm", expected.selm), ("arlm", expected.arlm)):
        for layer, (_, value) in enumerate(prefix.layers):
            real = np.s_[:, :, value.shape[2] - int(prefix.length) : value.shape[2]]
            ours = found.get(f"{name}.{layer}.value.start")
            if ours is None:
                ours = stored_values(found[f"{name}.{layer}.records.start"], value.shape[3])
            errors.append(relative_error(ours[real], value.numpy()[real]))
    return float(np.max(errors))
