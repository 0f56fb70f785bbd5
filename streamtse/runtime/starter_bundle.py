"""Loads the starter's graphs, which ship in the package and so need no export.

Their folder is a bundle for 560 ms chunks. Each other chunk size adds a manifest and graphs whose
names end in that size, and all read the one file of weights.
"""

import dataclasses

from streamtse.errors import SettingError
from streamtse.runtime.backends import onnx_cpu
from streamtse.runtime.backends.base import Backend
from streamtse.runtime.backends.registry import AUTO, check_device, thread_count
from streamtse.runtime.manifest import check_max_streams, read_manifest
from streamtse.runtime.tensor_spec import with_slots
from streamtse.starter import STARTER_BUNDLE

DEFAULT_CHUNK_MS = 560
SHIPPED_CHUNKS_MS = (80, 160, DEFAULT_CHUNK_MS)
SHIPPED_DEVICES = (AUTO, onnx_cpu.ENTRY.name)


def file_suffix(chunk_ms: int) -> str:
    """Return what the names of a chunk size's manifest and graphs end in."""
    return "" if chunk_ms == DEFAULT_CHUNK_MS else f"-{chunk_ms}"


def load_starter(
    chunk_ms: int | None, device: str, threads: int | None, max_streams: int | None
) -> Backend:
    """Load the shipped graphs on the CPU. Nothing is written, and nothing is downloaded.

    They run as if they had been exported with this `--max-streams`, or with none.
    """
    chunk_ms = DEFAULT_CHUNK_MS if chunk_ms is None else chunk_ms
    check_device(device)
    if chunk_ms not in SHIPPED_CHUNKS_MS:
        raise SettingError(
            f"The starter ships for chunks of {', '.join(map(str, SHIPPED_CHUNKS_MS))} ms, not "
            f"{chunk_ms!r}. For another multiple of 80, run `export-engines --chunk`, and load "
            "that bundle."
        )
    if device not in SHIPPED_DEVICES:
        raise SettingError(
            f"The starter ships for the CPU, not for {device}. Run `export-engines` on that "
            "machine, and load its bundle."
        )
    manifest = read_manifest(STARTER_BUNDLE, suffix=file_suffix(int(chunk_ms)))
    manifest = dataclasses.replace(manifest, max_streams=check_max_streams(max_streams))
    if (max_streams or 1) == 1:
        tensors = {name: with_slots(spec, 1) for name, spec in manifest.tensors.items()}
        manifest = dataclasses.replace(manifest, tensors=tensors, slots=1, batched={})
    return onnx_cpu.ENTRY.load(STARTER_BUNDLE, manifest, 0, thread_count(threads))


def check_chunk(backend: Backend, chunk_ms: int | None) -> Backend:
    """Return the backend, unless a chunk size was asked for that its bundle does not have."""
    if chunk_ms not in (None, backend.manifest.chunk_ms):
        raise SettingError(
            f"This bundle runs {backend.manifest.cut}, but {chunk_ms} ms chunks were asked for. "
            f"Leave the size out, or run `export-engines --chunk {chunk_ms}`."
        )
    return backend
