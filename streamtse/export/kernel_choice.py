"""Decides, on the card, which parts of a bundle run as Triton kernels."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from streamtse.errors import StreamTSEError
from streamtse.export.parity.recording import check_against_saved
from streamtse.isolation import isolated
from streamtse.kernels.triton.compiler import has_triton
from streamtse.runtime.backends.base import Backend
from streamtse.runtime.backends.cuda import ENTRY
from streamtse.runtime.backends.cuda.device import Device
from streamtse.runtime.manifest import Manifest

TIMED_CHUNKS = 20
Say = Callable[[str], None]


def choose_kernels(folder: Path, manifest: Manifest, device: Device, say: Say) -> None:
    """Enable the kernels that match PyTorch on this card, and that make a chunk faster.

    They are tried in another process, because a fault in a kernel ruins its whole CUDA context.
    """
    if not (manifest.kernel_parts and has_triton()):
        say("Kernels: none. They need Triton, and a stack whose layers are all FP16.")
        return
    manifest = dataclasses.replace(manifest, kernels_chosen_on=device.name)
    try:
        parts, verdict = isolated("trying the kernels", _try, folder, manifest, device.index)
    except StreamTSEError as error:
        parts, verdict = [], f"not used, as they cannot run here. {error}"
    say(f"Kernels: {verdict}")
    if parts:
        dataclasses.replace(manifest, kernel_parts=parts).write(folder)


def _try(folder: Path, manifest: Manifest, index: int) -> tuple[list[str], str]:
    """Return the parts to run as kernels, and the reason."""

    def load(parts: list[str]) -> Backend:
        return ENTRY.load(folder, dataclasses.replace(manifest, kernel_parts=parts), index, 1)

    plain_ms, parts = chunk_ms(load([])), manifest.kernel_parts
    report = check_against_saved(backend := load(parts), folder)
    if not report.passed:
        return [], f"not used, as they disagree with PyTorch.\n{report.text()}"
    ms = chunk_ms(backend)
    times = f"A chunk takes {ms:.2f} ms with them, {plain_ms:.2f} without."
    return (
        (parts, f"used for {', '.join(parts)}. {times}")
        if ms < plain_ms
        else ([], f"not used. {times}")
    )


def chunk_ms(backend: Backend) -> float:
    """Return the median milliseconds that one stream's chunk takes with a full KV cache."""
    manifest, seconds = backend.manifest, []
    workspace = backend.workspace(manifest.stream_graphs)
    state = {
        "top_k": manifest.top_k,
        "position": manifest.chunking.blocks,
        "prefix_length": manifest.tensors["selm.0.value.start"].shape[2],
        "active": 1,
    }
    for name, value in state.items():
        workspace.write(name, np.array([value]))
    for _ in range(TIMED_CHUNKS):
        began = time.perf_counter()
        workspace.run(manifest.programs["next"])
        seconds.append(time.perf_counter() - began)
    return 1000 * float(np.median(seconds))
