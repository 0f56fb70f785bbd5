"""Records each stage of a stream, and compares it with PyTorch's outputs. It needs no PyTorch."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from tqdm import tqdm

from streamtse.chunking import MEL_HOP
from streamtse.export.parity.report import TOLERANCES, Report, Row, relative_error
from streamtse.runtime.audio.samples import Samples
from streamtse.runtime.backends.base import Array, Backend, Workspace
from streamtse.runtime.backends.observed import ObservedBackend
from streamtse.runtime.extractor import Extractor
from streamtse.runtime.manifest import Manifest
from streamtse.runtime.voice import Voice

EXPECTED = "expected.npz"
# Two logits this close are a tie, as the order of a sum can decide which is larger.
TIE = 1e-5
RECORDED = r"context|\w*logits|latents|output|.*\.start"
Recording = dict[str, Array]  # name -> [1, time, ...]


def chunks_of(manifest: Manifest, mixture: Samples) -> Samples:
    """Reshape a mixture to [chunks, samples]. Offline, the single segment counts as one chunk."""
    return mixture.reshape(-1, manifest.chunking.samples if manifest.chunk_ms else len(mixture))


def _greedy(extractor: Extractor, chunks: Iterable[Samples], voice: Voice) -> Samples:
    """Return the greedy output for these chunks. A stream is not flushed, as that adds a chunk."""
    if not extractor.chunk_ms:
        return np.concatenate([*extractor.extract_pieces(chunks, voice, top_k=1)])
    with extractor.open(voice, top_k=1) as stream:
        return np.concatenate([np.zeros(extractor.delay_samples), *map(stream.push, chunks)])


def _tokens_of(logits: str) -> str:
    return logits.replace("logits", "tokens")


def record(
    backend: Backend, mixture: Samples, reference: Samples, forced: Recording | None = None
) -> Recording:
    """Run whole chunks with greedy decoding, and return the outputs of every stage by name.

    With `forced`, the run is teacher-forced: that recording's tokens replace the sampled ones.
    """
    manifest, recorded = backend.manifest, defaultdict(list)
    chunks = chunks_of(manifest, mixture)
    frames = chunks.shape[1] // manifest.codec.hop

    def observe(graph: str, workspace: Workspace, run: Callable[[], None]) -> None:
        run()
        for name in (x for x in manifest.graphs[graph].outputs if re.fullmatch(RECORDED, x)):
            recorded[name].append(workspace.read(name))
            if name.endswith("logits"):
                tokens_name = _tokens_of(name)
                chunk, frame = divmod(len(recorded[tokens_name]), frames)
                recorded[tokens_name].append(workspace.read("tokens")[:, frame, None])
                if forced:
                    workspace.write("tokens", forced[tokens_name][:, chunk * frames :][:, :frames])

    extractor = Extractor.from_backend(ObservedBackend(backend, observe))
    voice = extractor.enroll(reference)
    # Segment families also run the encoder graph to enrol.
    recorded["context"].clear()
    _greedy(extractor, tqdm(chunks, "Checking", unit="chunk", disable=None, leave=False), voice)
    # LauraTSE encodes its whole window each time. Only the end of that is the new chunk.
    recorded["context"] = [x[:, -(chunks.shape[1] // MEL_HOP) :] for x in recorded["context"]]
    found = {name: np.concatenate(x, 1) if x[1:] else x[0] for name, x in recorded.items() if x}
    if manifest.chunk_ms:
        found["output"][:, : manifest.delay_samples] = 0  # precedes the stream; never emitted
    return found


def _split_at_full_context(manifest: Manifest, by_chunk: Array) -> list[Array]:
    """Split [chunks, ...] into the chunks before the context is full, and those after."""
    return np.split(by_chunk, [manifest.chunking.blocks]) if manifest.chunk_ms else [by_chunk]


def stage_row(
    manifest: Manifest,
    stage: str,
    found: Array,
    expected: Array,
    chunks: int,
    positions: slice = slice(None),
) -> Row:
    """Compare two recordings [1, time, ...] of a stage, at `positions` within each chunk."""
    pair = (
        _split_at_full_context(manifest, x.reshape(chunks, -1, *x.shape[2:])[:, positions])
        for x in (found, expected)
    )
    return Row(stage, list(map(relative_error, *pair)), TOLERANCES[manifest.precision])


def stage_rows(manifest: Manifest, found: Recording, expected: Recording) -> list[Row]:
    """Compare every recorded stage, in the order that they run. The last row is end to end."""

    def row(stage: str, name: str, positions: slice = slice(None)) -> Row:
        return stage_row(manifest, stage, found[name], expected[name], chunks, positions)

    chunks = len(chunks_of(manifest, found["output"][0]))
    rows = [row("encoder: frames", "context")] if "context" in found else []
    exact = manifest.precision == "fp32"
    for name in (x for x in found if x.endswith("logits")):
        # Lower precisions may reorder two close logits, so their tokens are checked against the
        # bundle's own logits.
        logits = (expected if exact else found)[name][0]
        chosen = np.take_along_axis(logits, found[_tokens_of(name)][0, ..., None], -1)[..., 0]
        halves = _split_at_full_context(
            manifest, ~(chosen >= logits.max(-1) - TIE).reshape(chunks, -1)
        )
        stage = name.removesuffix("logits").rstrip("_") or "SELM"
        tokens = "greedy tokens" if exact else "tokens against own logits"
        rows += [
            row(f"{stage} prefill: logits", name, slice(1)),
            row(f"{stage} step: logits", name, slice(1, None)),
            Row(f"{stage}: {tokens}", [float(half.mean()) for half in halves], 0.0),
        ]
    rows += [row("ARLM: latents", "latents")] if "latents" in found else []
    return [*rows, row("end to end: samples", "output")]


def whole_chunks_row(
    backend: Backend, mixture: Samples, reference: Samples, found: Recording
) -> Row:
    """Check that a normal run gives the same audio as `found`, which ran graph by graph.

    A normal run takes a different path: one CUDA graph replay, or one fused decode loop.
    """
    extractor, chunks = Extractor.from_backend(backend), chunks_of(backend.manifest, mixture)
    output = _greedy(extractor, chunks, extractor.enroll(reference))[None]
    return stage_row(
        backend.manifest, "whole chunks: samples", output, found["output"], len(chunks)
    )


def check_against_saved(backend: Backend, folder: Path) -> Report:
    """Check a backend against the PyTorch outputs that were saved in its bundle's `folder`."""
    with np.load(folder / EXPECTED, allow_pickle=False) as file:
        expected = dict(file)
    audio = expected["mixture"], expected["reference"]
    rows = stage_rows(backend.manifest, record(backend, *audio, expected), expected)
    rows.append(whole_chunks_row(backend, *audio, record(backend, *audio)))
    return Report(backend.manifest.precision, backend.description, rows)
