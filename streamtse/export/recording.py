"""Records each stage of a stream, and sets it against PyTorch's saved outputs. Needs no torch."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from tqdm import tqdm

from streamtse.export.report import TOLERANCES, Report, Row, relative_error
from streamtse.runtime.backends.base import Array, Backend, Workspace
from streamtse.runtime.backends.observed import ObservedBackend
from streamtse.runtime.extractor import Extractor
from streamtse.runtime.manifest import Manifest
from streamtse.runtime.samples import Samples

EXPECTED = "expected.npz"
# Two logits this close are a tie: the order of a sum decides between them.
TIE = 1e-5
RECORDED = {
    "encoder": ["context"],
    "selm_prefill": ["logits"],
    "selm_step": ["logits"],
    "arlm": ["latents"],
    "codec_first": ["output"],
    "codec": ["output"],
}
Recording = dict[str, Array]  # name -> [1, time, ...]


def record(
    backend: Backend, mixture: Samples, reference: Samples, forced: Array | None = None
) -> Recording:
    """Stream whole chunks greedily. With `forced`, those tokens replace the ones it draws."""
    manifest, pieces = backend.manifest, defaultdict(list)

    def observe(graph: str, workspace: Workspace) -> None:
        workspace.run([graph])
        names = RECORDED.get(graph, manifest.graphs[graph].outputs)
        for name in names:
            pieces[name].append(workspace.read(name))
        if "logits" in names:
            chunk, frame = divmod(len(pieces["tokens"]), manifest.chunking.codec_frames)
            pieces["tokens"].append(workspace.read("tokens")[:, frame, None])
            if forced is not None:
                workspace.write(
                    "tokens", forced.reshape(-1, *manifest.tensors["tokens"].shape)[chunk]
                )

    extractor = Extractor.from_backend(ObservedBackend(backend, observe))
    chunks = mixture.reshape(-1, manifest.chunking.samples)
    with extractor.open(extractor.enroll(reference), top_k=1) as stream:
        for chunk in tqdm(chunks, "Checking", unit="chunk", disable=None, leave=False):
            stream.push(chunk)
    found = {name: x[0] if len(x) == 1 else np.concatenate(x, 1) for name, x in pieces.items()}
    found["output"][:, : manifest.delay_samples] = 0  # from before the stream, and never emitted
    return found


def stage_row(
    manifest: Manifest, stage: str, found: Array, expected: Array, per_chunk: int,
    places: slice = slice(None),
) -> Row:  # fmt: skip
    found, expected = (x.reshape(-1, per_chunk, *x.shape[2:])[:, places] for x in (found, expected))
    halves = (slice(manifest.chunking.blocks), slice(manifest.chunking.blocks, None))
    errors = [relative_error(found[half], expected[half]) for half in halves]
    return Row(stage, errors, TOLERANCES[manifest.precision])


def stage_rows(manifest: Manifest, found: Recording, expected: Recording) -> list[Row]:
    def row(stage: str, name: str, places: slice = slice(None)) -> Row:
        per_chunk = frames if name == "logits" else manifest.tensors[name].shape[1]
        return stage_row(manifest, stage, found[name], expected[name], per_chunk, places)

    frames = manifest.chunking.codec_frames
    # Narrower formats may flip a close call, so their draws are held to their own logits.
    logits = (expected if manifest.precision == "fp32" else found)["logits"][0]
    chosen = np.take_along_axis(logits, found["tokens"][0, ..., None], -1)[..., 0]
    halves = np.split(~(chosen >= logits.max(-1) - TIE), [manifest.chunking.blocks * frames])
    tokens = "greedy tokens" if manifest.precision == "fp32" else "tokens against own logits"
    return [
        row("encoder: frames", "context"),
        row("SELM prefill: logits", "logits", slice(1)),
        row("SELM step: logits", "logits", slice(1, None)),
        Row(tokens, [float(half.mean()) for half in halves], 0.0),
        row("ARLM: latents", "latents"),
        row("end to end: samples", "output"),
    ]


def whole_chunks_row(
    backend: Backend, mixture: Samples, reference: Samples, found: Recording
) -> Row:
    """Users run a chunk as one replay, which must equal the same graphs run one by one."""
    extractor, manifest = Extractor.from_backend(backend), backend.manifest
    with extractor.open(extractor.enroll(reference), top_k=1) as stream:
        output = np.pad(stream.push(mixture), (manifest.delay_samples, 0))[None]
    samples = manifest.chunking.samples
    return stage_row(manifest, "whole chunks: samples", output, found["output"], samples)


def check_against_saved(backend: Backend, folder: Path) -> Report:
    with np.load(folder / EXPECTED, allow_pickle=False) as file:
        expected = dict(file)
    audio = expected["mixture"], expected["reference"]
    rows = stage_rows(backend.manifest, record(backend, *audio, expected["tokens"]), expected)
    rows.append(whole_chunks_row(backend, *audio, record(backend, *audio)))
    return Report(backend.manifest.precision, backend.description, rows)
