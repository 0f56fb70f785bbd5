"""Decides, on the card, which parts of a bundle run as Triton kernels."""

import dataclasses
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np

from streamtse.bench.timing import Feed
from streamtse.export.parity.recording import check_against_saved
from streamtse.isolation import isolated
from streamtse.kernels.triton.compiler import has_triton
from streamtse.runtime.backends.base import Backend, Workspace
from streamtse.runtime.backends.cuda import ENTRY
from streamtse.runtime.backends.cuda.device import Device
from streamtse.runtime.backends.observed import ObservedBackend
from streamtse.runtime.manifest import Manifest

TIMED_CHUNKS = 20
Say = Callable[[str], None]


def choose_kernels(folder: Path, manifest: Manifest, device: Device, say: Say) -> None:
    """Enable the kernels that match PyTorch on this card, and that make a chunk faster.

    They are tried in another process, because a fault in a kernel ruins its whole CUDA context.
    """
    if not (manifest.kernel_parts and has_triton()):
        say("Kernels: none. They need Triton, a stack that is all FP16, and this release's export.")
        return
    manifest = dataclasses.replace(manifest, kernels_chosen_on=device.name)
    try:
        parts, verdict = isolated("trying the kernels", _try, folder, manifest, device.index)
    except Exception as error:  # Triton and PyTorch raise many kinds
        parts, verdict = [], f"not used, as they cannot run here. {error}"
    say(f"Kernels: {verdict}")
    if parts:
        dataclasses.replace(manifest, kernel_parts=parts).write(folder)


def _try(folder: Path, manifest: Manifest, index: int) -> tuple[list[str], str]:
    """Return the parts to run as kernels, and the reason."""

    def load(parts: list[str]) -> Backend:
        return ENTRY.load(folder, dataclasses.replace(manifest, kernel_parts=parts), index, 1)

    parts = manifest.kernel_parts
    report = check_against_saved(backend := load(parts), folder)
    if report.passed and manifest.backend == "torch" and manifest.slots > 1:
        report = check_against_saved(_in_full_batches(backend), folder)
    if not report.passed:
        return [], f"not used, as they disagree with PyTorch.\n{report.text()}"
    ms = chunk_ms(backend)
    del backend  # frees the card for the next
    # An engine may beat the kernels at one stack. PyTorch's own operators come nowhere near.
    for part in parts if manifest.gpu_kernels and parts[1:] else ():
        fewer = [other for other in parts if other != part]
        if (without := chunk_ms(load(fewer))) < ms:
            parts, ms = fewer, without
    plain_ms = chunk_ms(load([]))
    times = f"A chunk takes {ms:.2f} ms with them, {plain_ms:.2f} without."
    if parts and ms < plain_ms:
        return parts, f"used for {', '.join(parts)}. {times}"
    return [], f"not used. {times}"


def _in_full_batches(backend: Backend) -> Backend:
    """Make every run compute all the slots. The PyTorch backend then launches other kernels."""
    manifest = backend.manifest

    def widen(graph: str, workspace: Workspace, _: object) -> None:
        workspace.run([graph], range(manifest.slots if graph in manifest.stream_graphs else 1))

    return ObservedBackend(backend, widen)


def chunk_ms(backend: Backend) -> float:
    """Return the median milliseconds that one stream's chunk takes, with its context full."""
    feed = Feed(backend)
    count = TIMED_CHUNKS if backend.manifest.chunk_ms else 1
    return 1000 * float(np.median(timeit.repeat(feed.push, number=1, repeat=count)))
