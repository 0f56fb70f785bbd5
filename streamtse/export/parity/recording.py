"""Records each stage of a stream, and sets it against PyTorch's saved outputs. Needs no torch."""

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
# Two logits this close are a tie: the order of a sum decides between them.
TIE = 1e-5
RECORDED = r"context|\w*logits|latents|output|.*\.start"
Recording = dict[str, Array]  # name -> [1, time, ...]


def chunks_of(manifest: Manifest, mixture: Samples) -> Samples:
    """Offline, the one segment counts as a chunk."""
    return mixture.reshape(-1, manifest.chunking.samples if manifest.chunk_ms else len(mixture))


def _greedy(extractor: Extractor, chunks: Iterable[Samples], voice: Voice) -> Samples:
    """What the chunks give, with no flush after them where that would run one more."""
    if not extractor.chunk_ms:
        return np.concatenate([*extractor.extract_pieces(chunks, voice, top_k=1)])
    with extractor.open(voice, top_k=1) as stream:
        return np.concatenate([np.zeros(extractor.delay_samples), *map(stream.push, chunks)])


def _tokens_of(logits: str) -> str:
    return logits.replace("logits", "tokens")


def record(
    backend: Backend, mixture: Samples, reference: Samples, forced: Recording | None = None
) -> Recording:
    """Run whole chunks greedily. With `forced`, its tokens replace the ones it draws."""
    manifest, pieces = backend.manifest, defaultdict(list)
    chunks = chunks_of(manifest, mixture)
    frames = chunks.shape[1] // manifest.codec.hop if manifest.codec else 0

    def observe(graph: str, workspace: Workspace, run: Callable[[], None]) -> None:
        run()
        for name in (x for x in manifest.graphs[graph].outputs if re.fullmatch(RECORDED, x)):
            pieces[name].append(workspace.read(name))
            if name.endswith("logits"):
                drawn = _tokens_of(name)
                chunk, frame = divmod(len(pieces[drawn]), frames)
                pieces[drawn].append(workspace.read("tokens")[:, frame, None])
                if forced:
                    workspace.write("tokens", forced[drawn][:, chunk * frames :][:, :frames])

    extractor = Extractor.from_backend(ObservedBackend(backend, observe))
    voice = extractor.enroll(reference)
    pieces["context"].clear()  # a family that reads passages enrols with the same graph
    _greedy(extractor, tqdm(chunks, "Checking", unit="chunk", disable=None, leave=False), voice)
    # LauraTSE encodes a whole window each time, and the chunk is its end.
    pieces["context"] = [x[:, -(chunks.shape[1] // MEL_HOP) :] for x in pieces["context"]]
    found = {name: np.concatenate(x, 1) if x[1:] else x[0] for name, x in pieces.items() if x}
    if manifest.chunk_ms:
        found["output"][:, : manifest.delay_samples] = 0  # from before the stream; never emitted
    return found


def _halves(manifest: Manifest, by_chunk: Array) -> list[Array]:
    """The chunks before the context is full, and those after."""
    return np.split(by_chunk, [manifest.chunking.blocks]) if manifest.chunk_ms else [by_chunk]


def stage_row(
    manifest: Manifest,
    stage: str,
    found: Array,
    expected: Array,
    chunks: int,
    places: slice = slice(None),
) -> Row:
    pair = (
        _halves(manifest, x.reshape(chunks, -1, *x.shape[2:])[:, places]) for x in (found, expected)
    )
    return Row(stage, list(map(relative_error, *pair)), TOLERANCES[manifest.precision])


def stage_rows(manifest: Manifest, found: Recording, expected: Recording) -> list[Row]:
    def row(stage: str, name: str, places: slice = slice(None)) -> Row:
        return stage_row(manifest, stage, found[name], expected[name], chunks, places)

    chunks = len(chunks_of(manifest, found["output"][0]))
    rows = [row("encoder: frames", "context")] if "context" in found else []
    exact = manifest.precision == "fp32"
    for name in (x for x in found if x.endswith("logits")):
        # Narrower formats may flip a close call, so their draws are held to their own logits.
        logits = (expected if exact else found)[name][0]
        chosen = np.take_along_axis(logits, found[_tokens_of(name)][0, ..., None], -1)[..., 0]
        halves = _halves(manifest, ~(chosen >= logits.max(-1) - TIE).reshape(chunks, -1))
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
    """Users get one replay, or one decode loop, which must equal the graphs run one by one."""
    extractor, chunks = Extractor.from_backend(backend), chunks_of(backend.manifest, mixture)
    output = _greedy(extractor, chunks, extractor.enroll(reference))[None]
    return stage_row(
        backend.manifest, "whole chunks: samples", output, found["output"], len(chunks)
    )


def check_against_saved(backend: Backend, folder: Path) -> Report:
    with np.load(folder / EXPECTED, allow_pickle=False) as file:
        expected = dict(file)
    audio = expected["mixture"], expected["reference"]
    rows = stage_rows(backend.manifest, record(backend, *audio, expected), expected)
    rows.append(whole_chunks_row(backend, *audio, record(backend, *audio)))
    return Report(backend.manifest.precision, backend.description, rows)
