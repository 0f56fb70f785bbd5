"""A bundle's `manifest.json`: all that the runtime knows about a model."""

import dataclasses
import hashlib
import json
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from streamtse.chunking import MEL_HOP, SAMPLE_RATE, Chunking, Offline, frames_covering
from streamtse.errors import BundleError, SettingError
from streamtse.io.files import sha256
from streamtse.kernels.cpu import FUSED_LAYOUT
from streamtse.runtime.kernel_specs import Fused, GpuKernels
from streamtse.runtime.migrations import migrated
from streamtse.runtime.tensor_spec import TensorSpec
from streamtse.specs import CodecSpec, DecodingSpec

FORMAT_VERSION = 2
MANIFEST, WEIGHTS, FUSED_WEIGHTS = "manifest.json", "weights.bin", "fused.bin"
CHECKPOINT = "model.safetensors"  # in a bundle for PyTorch, in place of graphs
# Files made for one GPU from the rest of the bundle.
BUILT = (".plan", ".cubin")
MOST_STREAMS = 16_384
# Other programs also write a manifest.json that lists files. Only a bundle's has all of these.
BUNDLE_KEYS = {"format_version", "weights_sha256", "tensors", "graphs", "files", "sha256"}


class FileSpec(TypedDict):
    """The size and hash that one of a bundle's files was written with."""

    bytes: int
    sha256: str


@dataclass(frozen=True)
class GraphSpec:
    """A graph reads and writes buffers, which are named in the manifest's `tensors`."""

    inputs: list[str]
    outputs: list[str]
    updates: dict[str, str]  # output -> the state that it is copied to after the run
    in_place: dict[str, str]  # output -> the cache whose buffer it shares


@dataclass(frozen=True)
class EngineBuild:
    """What a bundle's TensorRT engines were built with, and so what can load them."""

    library: str
    version: str
    gpu: str

    def __str__(self) -> str:
        return f"{self.library} {self.version} for {self.gpu}"


@dataclass(frozen=True)
class Manifest:
    """Describes a bundle: its model, its buffers and graphs, and the order that they run in."""

    model: str
    weights_sha256: str
    config: dict[str, Any]  # the model's own config, whose fields depend on its family
    chunk_ms: int | None  # None for an offline bundle
    context_seconds: float
    delay_samples: int
    codec: CodecSpec
    top_k: int
    precision: str
    tensors: dict[str, TensorSpec]
    graphs: dict[str, GraphSpec]
    programs: dict[str, list[str]]
    # Output of enrolment -> the state whose leading corner it fills. Other state starts at zero.
    starts: dict[str, str]
    # Sizes that vary at run time, each as [least, usual, most].
    sizes: dict[str, list[int]] = field(default_factory=dict)
    decoding: DecodingSpec | None = None
    untrained: bool = False
    max_streams: int | None = None
    slots: int = 1  # streams that share a workspace, and so can run as one batch
    # Whether each graph's batch axis is fixed at `slots`. If not, a graph takes one slot.
    fixed_batch: bool = False
    # Graph that takes one slot -> a variant of it that takes any range of slots.
    batched: dict[str, str] = field(default_factory=dict)
    opset: int = 24
    backend: str = "onnx"
    gpu: str | None = None  # the architecture that the graphs were lowered for, such as sm89
    # Layer -> its precision, for the layers that calibration kept above `precision`.
    higher_precision_layers: dict[str, str] = field(default_factory=dict)
    engines: EngineBuild | None = None
    # The modules that Triton's kernels can stand in for. Once they have been tried on a card, only
    # those that matched PyTorch and were faster. They are used on no other kind of card.
    kernel_parts: list[str] = field(default_factory=list)
    kernels_chosen_on: str | None = None
    gpu_kernels: GpuKernels | None = None  # a bundle for PyTorch needs none: it plans its own
    fused: Fused | None = None
    files: dict[str, FileSpec] = field(default_factory=dict)
    # Ends the names of this manifest's file and its graphs', where bundles share a folder.
    file_suffix: str = ""

    @property
    def chunking(self) -> Chunking:
        """A live bundle's chunk and context. Raises for an offline bundle."""
        if self.chunk_ms is None:
            raise SettingError(
                "An offline bundle reads seconds ahead, so it cannot stream. Use `extract`, or "
                "export without --offline."
            )
        return Chunking(self.chunk_ms, self.context_seconds)

    @property
    def offline(self) -> Offline:
        """An offline bundle's segments. Raises for a live bundle."""
        if self.chunk_ms is not None:
            raise SettingError("This needs an offline bundle. Run `export-engines --offline`.")
        return Offline(self.context_seconds)

    @property
    def cut(self) -> Chunking | Offline:
        """How audio is cut up: into chunks if live, or into segments if offline."""
        return self.chunking if self.chunk_ms else self.offline

    @property
    def reference_samples(self) -> int:
        """The length that a reference is padded or trimmed to."""
        return frames_covering(round(self.config["reference_seconds"] * SAMPLE_RATE)) * MEL_HOP

    @property
    def stream_graphs(self) -> list[str]:
        """The graphs that a stream runs after enrolment."""
        programs = (graphs for name, graphs in self.programs.items() if name != "enroll")
        return list(dict.fromkeys(graph for graphs in programs for graph in graphs))

    @property
    def stream_bytes(self) -> int:
        """The size of one stream's buffers, which is mostly that of its KV caches."""
        return sum(spec.nbytes for spec in self.buffers(self.stream_graphs).values()) // self.slots

    def sizes_at(self, bound: int) -> dict[str, int]:
        """Each size at its least (0), usual (1) or most (2)."""
        return {name: bounds[bound] for name, bounds in self.sizes.items()}

    def varies(self, graph: str) -> bool:
        """Whether any of a graph's buffers has a dynamic axis."""
        return any(spec.dynamic_axis for spec in self.buffers([graph]).values())

    def tensors_of(self, graph: str) -> dict[str, TensorSpec]:
        """A graph's inputs and outputs."""
        in_place = self.graphs[graph].in_place.items()
        return self.buffers([graph]) | {output: self.tensors[cache] for output, cache in in_place}

    def buffers(self, graphs: list[str]) -> dict[str, TensorSpec]:
        """The buffers that these graphs need."""
        specs = [self.graphs[name] for name in graphs]
        names = [name for spec in specs for name in (*spec.inputs, *spec.outputs, *spec.updates)]
        return {name: self.tensors[name] for name in names}

    def write(self, folder: Path, paths: list[Path] | None = None) -> "Manifest":
        """Save the manifest with the hashes of `paths`, or of all the other files in `folder`."""
        paths = paths or sorted(path for path in folder.iterdir() if path.name != MANIFEST)
        files = {
            path.name: FileSpec(bytes=path.stat().st_size, sha256=sha256(path)) for path in paths
        }
        manifest = dataclasses.replace(self, files=files)
        values = {"format_version": FORMAT_VERSION} | msgspec.to_builtins(manifest)
        text = json.dumps(values | {"sha256": _digest(values)}, indent=1)
        _manifest_path(folder, self.file_suffix).write_text(text)
        return manifest


def _manifest_path(folder: Path, suffix: str) -> Path:
    return folder / MANIFEST.replace(".", f"{suffix}.")


def check_max_streams(count: int | None) -> int | None:
    """Return a limit on streams unchanged. Refuse one that is out of range."""
    if count is not None and count not in range(1, MOST_STREAMS + 1):
        raise SettingError(f"max_streams is {count!r}. Choose 1 to {MOST_STREAMS}.")
    return count


def _digest(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def check_replaceable(folder: Path) -> None:
    """A new bundle replaces its whole folder, so the folder may hold nothing but an old one."""
    if not folder.exists():
        return
    if not folder.is_dir() or folder.samefile(Path.cwd()):
        raise SettingError(f"A bundle cannot replace {folder}. Name a folder other than this one.")
    try:
        values = json.loads((folder / MANIFEST).read_bytes())
        ours = {MANIFEST, *values["files"]} if values.keys() >= BUNDLE_KEYS else set()
    except (OSError, ValueError, AttributeError, TypeError):
        ours = set()
    if others := sorted(x.name for x in folder.iterdir() if x.name not in ours or x.is_dir()):
        raise SettingError(
            f"{folder} holds {others[0]}, which no bundle's manifest lists. "
            "Move it away, or name another folder."
        )


def rebuild_command(folder: Path) -> str:
    """Return the command that builds a bundle's engines again, for an error message."""
    return f"`streamtse build-engines {shlex.quote(str(folder))}`"


def _damaged(folder: Path, cause: str, built: bool = False) -> BundleError:
    cure = f"Run {rebuild_command(folder)}" if built else "Copy it again or rerun `export-engines`"
    return BundleError(f"The bundle {folder} is damaged: {cause}. {cure}.")


def read_manifest(folder: Path, check_built: bool = True, suffix: str = "") -> Manifest:
    """Read a bundle's manifest, and check that its files are as they were written."""
    if not (path := _manifest_path(folder, suffix)).is_file():
        raise BundleError(
            f"{folder} is not a bundle: there is no {MANIFEST} in it. "
            "Make one with `export-engines --chunk 560`."
        )
    try:
        values = json.loads(path.read_bytes())
        if values["format_version"] > FORMAT_VERSION:
            raise BundleError(
                f"The bundle {folder} has format {values['format_version']}, but this release "
                f"reads up to {FORMAT_VERSION}. Upgrade streamtse or rerun `export-engines`."
            )
        if values.pop("sha256") != _digest(values):
            raise _damaged(folder, f"{MANIFEST} has been changed")
        values = migrated(values)
        if values["fused"]:  # before the types, as another layout may have other fields
            _check_fused_layout(folder, values["fused"]["layout"])
        manifest = msgspec.convert(values, Manifest)
    except msgspec.ValidationError as error:
        raise _damaged(folder, f"{MANIFEST} cannot be read ({error})") from error
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(folder, f"{MANIFEST} cannot be read") from error
    for name, expected in manifest.files.items():
        built = name.endswith(BUILT)
        if (check_built or not built) and (fault := _fault(folder / name, expected)):
            raise _damaged(folder, f"{name} {fault}", built)
    return manifest


def _check_fused_layout(folder: Path, layout: int) -> None:
    """The kernels read through raw pointers, so another layout would give noise or a crash."""
    if layout != FUSED_LAYOUT:
        cure = "Upgrade streamtse or rerun" if layout > FUSED_LAYOUT else "Rerun"
        raise BundleError(
            f"{folder / FUSED_WEIGHTS} has layout {layout}, but this release's kernels read "
            f"layout {FUSED_LAYOUT}. {cure} `export-engines`."
        )


def _fault(path: Path, expected: FileSpec) -> str | None:
    if not path.is_file():
        return "is missing"
    if path.stat().st_size != expected["bytes"]:
        return f"has {path.stat().st_size} bytes but was written with {expected['bytes']}"
    return None if sha256(path) == expected["sha256"] else "has been changed"
