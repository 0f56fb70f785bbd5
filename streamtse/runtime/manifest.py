"""A bundle's `manifest.json`: all that the runtime knows about a model."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from streamtse.errors import BundleError
from streamtse.files import sha256

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class TensorSpec:
    shape: list[int]
    dtype: str


@dataclass(frozen=True)
class GraphSpec:
    """A graph reads and writes buffers, which are named in the manifest's `tensors`."""

    inputs: list[str]
    outputs: list[str]
    updates: dict[str, str]  # output -> the state that it is copied to after the run
    in_place: dict[str, str]  # output -> the cache whose buffer it shares


@dataclass(frozen=True)
class Manifest:
    model: str
    weights_sha256: str
    config: dict[str, Any]
    chunk_ms: int
    context_seconds: float
    delay_samples: int
    top_k: int
    precision: str
    tensors: dict[str, TensorSpec]
    graphs: dict[str, GraphSpec]
    programs: dict[str, list[str]]
    # Output of enrolment -> the state whose leading corner it fills. Other state starts at zero.
    starts: dict[str, str]
    files: dict[str, str] = field(default_factory=dict)  # name -> SHA-256

    def buffers(self, graphs: list[str]) -> dict[str, TensorSpec]:
        """The buffers that these graphs need."""
        specs = [self.graphs[name] for name in graphs]
        names = [name for spec in specs for name in (*spec.inputs, *spec.outputs, *spec.updates)]
        return {name: self.tensors[name] for name in names}

    def write(self, folder: Path) -> "Manifest":
        """Save the manifest with the hashes of the other files in `folder`."""
        files = {path.name: sha256(path) for path in sorted(folder.iterdir())}
        files.pop(MANIFEST, None)
        manifest = dataclasses.replace(self, files=files)
        values = {"format_version": FORMAT_VERSION} | dataclasses.asdict(manifest)
        (folder / MANIFEST).write_text(json.dumps(values | {"sha256": _digest(values)}, indent=1))
        return manifest


def _digest(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _damaged(folder: Path, cause: str) -> BundleError:
    return BundleError(
        f"The bundle {folder} is damaged: {cause}. Copy it again or rerun `export-engines`."
    )


def read_manifest(folder: Path) -> Manifest:
    """Read a bundle's manifest, and check that every file is as it was written."""
    if not (folder / MANIFEST).is_file():
        raise BundleError(
            f"{folder} is not a bundle: there is no {MANIFEST} in it. "
            "Make one with `export-engines --chunk 560`."
        )
    try:
        values = json.loads((folder / MANIFEST).read_bytes())
        if values["format_version"] > FORMAT_VERSION:
            raise BundleError(
                f"The bundle {folder} has format {values['format_version']}, but this release "
                f"reads up to {FORMAT_VERSION}. Upgrade streamtse or rerun `export-engines`."
            )
        if values.pop("sha256") != _digest(values):
            raise _damaged(folder, f"{MANIFEST} has been changed")
        del values["format_version"]
        values["tensors"] = {name: TensorSpec(**v) for name, v in values["tensors"].items()}
        values["graphs"] = {name: GraphSpec(**v) for name, v in values["graphs"].items()}
        manifest = Manifest(**values)
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(folder, f"{MANIFEST} cannot be read") from error
    for name, expected in manifest.files.items():
        if not (folder / name).is_file():
            raise _damaged(folder, f"{name} is missing")
        if sha256(folder / name) != expected:
            raise _damaged(folder, f"{name} is cut short or has been changed")
    return manifest
