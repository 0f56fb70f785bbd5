"""A bundle loaded on a GPU, with a runner for each of its graphs."""

import dataclasses
import weakref
from pathlib import Path

from streamtse.errors import BackendError
from streamtse.runtime.backends.base import BackendBase, Workspace
from streamtse.runtime.backends.cuda import ENTRY
from streamtse.runtime.backends.cuda.device import Device, Resources
from streamtse.runtime.backends.cuda.kernel_runner import Kernels, SplitRunner, with_subgraphs
from streamtse.runtime.backends.cuda.onnx_runner import load_sessions
from streamtse.runtime.backends.cuda.tensorrt_runner import load_engines
from streamtse.runtime.backends.cuda.voices import VoiceMemory
from streamtse.runtime.backends.cuda.workspace import DeviceWorkspace, Runner
from streamtse.runtime.backends.pool import WorkspacePool
from streamtse.runtime.manifest import Manifest


class CudaBackend(BackendBase):
    """A runner for each of a bundle's graphs on one GPU, and a pool of idle workspaces."""

    def __init__(self, folder: Path, manifest: Manifest, device: Device) -> None:
        self.manifest, self.card, self._pool = manifest, device, WorkspacePool()
        shared = Resources(device)
        self._open, self._voices = [shared], VoiceMemory(shared)
        # Not at exit, when the driver may have gone first.
        weakref.finalize(self, _close_all, self._open).atexit = False
        with shared.current():
            library, self._runners = _load_runners(folder, manifest, shared)
        shared.keep_values(self._runners)
        for graphs in (manifest.programs["enroll"], manifest.stream_graphs):
            self._pool.add(graphs, workspace := self._create(graphs))
        with shared.current():
            for runner in self._runners.values():
                runner.warmed_up()
        # An engine may refuse to be captured, and ONNX Runtime always does.
        self.capabilities = dataclasses.replace(
            ENTRY.capabilities, graph_capture=workspace.captured
        )
        replay = "CUDA graph replay" if self.replays else "launched graph by graph"
        if self.replays and manifest.sizes:
            replay += " of its steps"
        self.description = f"{library} on {device.name}, {replay}"

    def workspace(self, graphs: list[str]) -> Workspace:
        """Return the buffers that these graphs read and write."""
        Device.check_process()  # before the pool's lock, which a thread of the parent may have held
        return self._pool.lend(self, graphs, self._create, lambda x: self._close(x.resources))

    def _create(self, graphs: list[str]) -> DeviceWorkspace:
        self._open.append(resources := Resources(self.card))
        runners = {name: self._runners[name] for name in self.manifest.graphs if name in graphs}
        try:
            return DeviceWorkspace(resources, self.manifest, runners, self._voices)
        except BackendError:
            self._close(resources)
            raise

    def _close(self, resources: Resources) -> None:
        self._open.remove(resources)
        resources.close()


def _load_runners(
    folder: Path, manifest: Manifest, shared: Resources
) -> tuple[str, dict[str, Runner]]:
    """Load each graph in one form only: whole, or split where kernels were chosen for its parts."""
    load = load_engines if manifest.backend == "tensorrt" else load_sessions
    kernels, parts = manifest.gpu_kernels, manifest.kernel_parts
    if not (kernels and parts and manifest.kernels_chosen_on == shared.device.name):
        return load(folder, manifest, shared)
    split = {name: x for name, x in kernels.graphs.items() if set(x.parts) <= set(parts)}
    manifest = with_subgraphs(manifest, split)
    whole = {name: spec for name, spec in manifest.graphs.items() if name not in split}
    library, runners = load(folder, dataclasses.replace(manifest, graphs=whole), shared)
    shared.keep_values(runners)
    loaded = Kernels(folder, kernels, split, shared)
    runners |= {name: SplitRunner(x, loaded, runners) for name, x in split.items()}
    return f"{library}, with kernels for {', '.join(parts)},", runners


def _close_all(opened: list[Resources]) -> None:
    while opened and not Device.inherited():
        opened.pop().close()
