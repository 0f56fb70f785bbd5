"""Compares the cached, chunked runtime with PyTorch's whole-sequence forward.

One flipped token changes all that follows it, so PyTorch is teacher-forced on the tokens that the
runtime chose. If it would have chosen the same at every frame, the two free runs are equal too.
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from streamtse.calibration.voices import synthetic_case
from streamtse.chunking import MEL_HOP
from streamtse.export.recording import (
    EXPECTED,
    Recording,
    record,
    stage_row,
    stage_rows,
    whole_chunks_row,
)
from streamtse.export.report import TOLERANCES, Report, Row, relative_error
from streamtse.model.startse import Enrolment, StarTSE
from streamtse.runtime.backends.base import Array, Backend
from streamtse.runtime.chunk_loop import pad_reference
from streamtse.runtime.samples import Samples
from streamtse.runtime.voice import Voice

CHUNKS_AFTER_WRAP = 3


def compare(
    model: StarTSE, backend: Backend, case: tuple[Samples, Samples] | None = None,
    save_in: Path | None = None,
) -> Report:  # fmt: skip
    """Stream a (mixture, reference) until after the ring wraps, and check each stage."""
    manifest, chunking = backend.manifest, backend.manifest.chunking
    samples = (chunking.blocks + CHUNKS_AFTER_WRAP) * chunking.samples
    mixture, reference = case or synthetic_case(samples)
    mixture = np.resize(mixture, samples)
    found = record(backend, mixture, reference)

    def delayed(audio: Tensor) -> Array:
        return np.pad(audio.numpy(), ((0, 0), (manifest.delay_samples, 0)))[:, :samples]

    length = model.config.reference_frames * MEL_HOP
    padded, frames = pad_reference(Voice(reference).samples, length)
    whole, tokens = torch.tensor(mixture[None]), torch.tensor(found["tokens"])
    with torch.inference_mode():
        outputs = model(whole, torch.tensor(padded[None]), torch.tensor([frames]), tokens, chunking)
        decoded = delayed(model.decode(torch.tensor(found["latents"]), whole, chunking))
    expected = {name: getattr(outputs, name).numpy() for name in ("context", "logits", "latents")}
    expected |= {"output": delayed(outputs.samples), "tokens": found["tokens"]}
    if save_in:
        np.savez(save_in / EXPECTED, mixture=mixture, reference=reference, **expected)

    limit, first = TOLERANCES[manifest.precision], np.s_[:, : chunking.samples]
    *stages, end_to_end = stage_rows(manifest, found, expected)
    rows = [
        Row("enrolment: cached values", [_enrolment_error(found, outputs.enrolment)], limit),
        *stages,
        Row(
            "codec alone: first chunk",
            [relative_error(found["output"][first], decoded[first])],
            limit,
        ),
        stage_row(manifest, "codec alone: samples", found["output"], decoded, chunking.samples),
        end_to_end,
    ]
    if backend.replays:
        rows.append(whole_chunks_row(backend, mixture, reference, found))
    return Report(manifest.precision, backend.description, rows)


def _enrolment_error(found: Recording, expected: Enrolment) -> float:
    errors = []
    for name, prefix in (("selm", expected.selm), ("arlm", expected.arlm)):
        real = np.s_[:, :, -int(prefix.length) :]
        for layer, (_, value) in enumerate(prefix.layers):
            ours = found[f"{name}.{layer}.value.start"]
            errors.append(relative_error(ours[real], value.numpy()[real]))
    return float(np.max(errors))
