"""Compares the cached, chunked runtime with PyTorch's whole-sequence forward.

One flipped token changes all that follows it, so PyTorch is teacher-forced on the tokens that the
runtime chose. If it would have chosen the same at every frame, the two free runs are equal too.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from tabulate import tabulate
from tqdm import tqdm

from streamtse.calibration.voices import synthetic_case
from streamtse.chunking import MEL_HOP, Chunking
from streamtse.errors import ParityError
from streamtse.model.startse import Outputs, StarTSE
from streamtse.runtime.backends.base import Array, Backend, Workspace
from streamtse.runtime.backends.observed import ObservedBackend
from streamtse.runtime.chunk_loop import pad_reference
from streamtse.runtime.extractor import Extractor
from streamtse.runtime.samples import Samples

TOLERANCES = {"fp32": 1e-4, "int8": 5e-2}
CHUNKS_AFTER_WRAP = 3
# Two logits this close are a tie: the order of a sum decides between them.
TIE = 1e-5
RECORDED = {
    "encoder": ["context"],
    "selm_prefill": ["logits"],
    "selm_step": ["logits"],
    "arlm": ["tokens", "latents"],
    "codec_first": ["output"],
    "codec": ["output"],
}


class Row(NamedTuple):
    stage: str
    errors: list[float]  # before the ring wraps, then after, where the stage runs then
    limit: float

    @property
    def passed(self) -> bool:
        return all(error <= self.limit for error in self.errors)  # NaN fails


@dataclass(frozen=True)
class Report:
    precision: str
    rows: list[Row]

    def table(self) -> str:
        cells = [
            [row.stage, *[*row.errors, None][:2], row.limit, "ok" if row.passed else "FAILED"]
            for row in self.rows
        ]
        headers = ["Relative error of", "Ring filling", "Ring wrapped", "Limit", ""]
        return tabulate(cells, headers, floatfmt=".1e", missingval="-")

    def require_pass(self) -> None:
        for row in self.rows:
            if not row.passed:
                cure = "report this" if self.precision == "fp32" else "use --precision fp32"
                raise ParityError(
                    f"The {self.precision} graphs disagree with PyTorch: {row.stage} is off by "
                    f"{np.max(row.errors):.1e}, and the limit is {row.limit:.0e}. Please {cure}."
                )


def relative_error(found: Array, expected: Array) -> float:
    expected = expected.astype(np.float64)
    return float(np.linalg.norm(found - expected) / max(np.linalg.norm(expected), 1e-30))


def compare(
    model: StarTSE, backend: Backend, case: tuple[Samples, Samples] | None = None
) -> Report:
    """Stream a (mixture, reference) greedily until after the ring wraps, and check each stage."""
    manifest = backend.manifest
    chunking = Chunking(manifest.chunk_ms, manifest.context_seconds)
    chunks = chunking.blocks + CHUNKS_AFTER_WRAP
    mixture, reference = case or synthetic_case(chunks * chunking.samples)
    mixture = np.resize(mixture, chunks * chunking.samples)
    found, reference = _stream(backend, mixture.reshape(chunks, -1), reference)

    padded, frames = pad_reference(reference, model.config.reference_frames * MEL_HOP)
    inputs = (mixture[None], padded[None], np.array([frames]), found["tokens"])
    with torch.inference_mode():
        expected = model.forward(*map(torch.from_numpy, inputs), chunking=chunking)
        decoded = model.decode(
            torch.from_numpy(found["latents"]), torch.from_numpy(inputs[0]), chunking
        )

    limit = TOLERANCES[manifest.precision]

    def row(stage: str, ours: Array, theirs: Array, places: slice = slice(None)) -> Row:
        ours, theirs = (x.reshape(chunks, -1, *x.shape[2:])[:, places] for x in (ours, theirs))
        halves = (slice(chunking.blocks), slice(chunking.blocks, None))
        return Row(stage, [relative_error(ours[half], theirs[half]) for half in halves], limit)

    def delayed(samples: torch.Tensor) -> Array:
        return np.pad(samples.numpy(), ((0, 0), (manifest.delay_samples, 0)))[:, : len(mixture)]

    logits, audio = expected.logits.numpy(), found["output"]
    audio[:, : manifest.delay_samples] = 0  # from before the stream began, and never emitted
    first = relative_error(audio[:, : chunking.samples], delayed(decoded)[:, : chunking.samples])
    rows = [
        Row("enrolment: cached values", [_enrolment_error(found, expected)], limit),
        row("encoder: frames", found["context"], expected.context.numpy()),
        row("SELM prefill: logits", found["logits"], logits, slice(1)),
        row("SELM step: logits", found["logits"], logits, slice(1, None)),
        row("ARLM: latents", found["latents"], expected.latents.numpy()),
        Row("codec alone: first chunk", [first], limit),
        row("codec alone: samples", audio, delayed(decoded)),
        row("end to end: samples", audio, delayed(expected.samples)),
        _token_row(found["tokens"], logits if limit < 1e-3 else found["logits"], chunking),
    ]
    return Report(manifest.precision, rows)


def _stream(
    backend: Backend, chunks: Samples, reference: Samples
) -> tuple[dict[str, Array], Samples]:
    """Return what each stage made, joined along time, and the audio that was enrolled."""
    pieces = defaultdict(list)

    def record(graph: str, workspace: Workspace) -> None:
        workspace.run([graph])
        for name in RECORDED.get(graph, backend.manifest.graphs[graph].outputs):
            pieces[name].append(workspace.read(name))

    extractor = Extractor.from_backend(ObservedBackend(backend, record))
    voice = extractor.enroll(reference)
    with extractor.open(voice, top_k=1) as stream:
        for chunk in tqdm(chunks, "Checking", unit="chunk", disable=None, leave=False):
            stream.push(chunk)
    joined = {name: x[0] if len(x) == 1 else np.concatenate(x, 1) for name, x in pieces.items()}
    return joined, voice.samples


def _enrolment_error(found: dict[str, Array], expected: Outputs) -> float:
    errors = []
    for name, prefix in (("selm", expected.enrolment.selm), ("arlm", expected.enrolment.arlm)):
        real = (..., slice(-int(prefix.length), None), slice(None))
        for layer, (_, value) in enumerate(prefix.layers):
            ours = found[f"{name}.{layer}.value.start"]
            errors.append(relative_error(ours[real], value.numpy()[real]))
    return float(np.max(errors))


def _token_row(tokens: Array, logits: Array, chunking: Chunking) -> Row:
    """The share of tokens that are not the best of `logits`."""
    chosen = np.take_along_axis(logits, tokens[..., None], -1)[0, ..., 0]
    differs = ~(chosen >= logits[0].max(-1) - TIE)
    halves = np.split(differs, [chunking.blocks * chunking.codec_frames])
    return Row("greedy tokens: share changed", [float(half.mean()) for half in halves], 0.0)
