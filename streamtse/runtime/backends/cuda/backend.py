"""A bundle loaded on a GPU. Workspaces are slow to warm up, so finished ones are reused."""

import dataclasses
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path

from streamtse.errors import BackendError
from streamtse.runtime.backends.base import BackendBase, Workspace
from streamtse.runtime.backends.cuda import ENTRY
from streamtse.runtime.backends.cuda.device import Device, Resources
from streamtse.runtime.backends.cuda.kernel_runner import KernelRunner
from streamtse.runtime.backends.cuda.onnx_runner import load_sessions
from streamtse.runtime.backends.cuda.tensorrt_runner import load_engines
from streamtse.runtime.backends.cuda.workspace import DeviceWorkspace
from streamtse.runtime.manifest import Manifest

MAX_IDLE_WORKSPACES = 4


class CudaBackend(BackendBase):
    """A runner for each of a bundle's graphs on one GPU, and a pool of idle workspaces."""

    def __init__(self, folder: Path, manifest: Manifest, device: Device) -> None:
        self.manifest, self.device = manifest, device
        self._lock = threading.Lock()
        self._idle: dict[frozenset[str], deque[DeviceWorkspace]] = defaultdict(deque)
        shared = Resources(device)
        self._open = [shared]
        # Not at exit, when the driver may have gone first.
        weakref.finalize(self, _close_all, self._open).atexit = False
        with shared.current():
            load = load_engines if manifest.backend == "tensorrt" else load_sessions
            library, self._runners = load(folder, manifest, shared)
            if manifest.kernels and manifest.kernels.chosen_on == device.name:
                self._runners[manifest.kernels.graph] = KernelRunner(
                    folder, manifest.kernels, shared
                )
                library += " with decode kernels"
        shared.keep_values(self._runners)
        for graphs in map(frozenset, (manifest.programs["enroll"], manifest.stream_graphs)):
            self._idle[graphs].append(workspace := self._create(graphs))
        # An engine may refuse to be captured, and ONNX Runtime always does.
        self.capabilities = dataclasses.replace(
            ENTRY.capabilities, graph_capture=workspace.captured
        )
        replay = "CUDA graph replay" if self.replays else "launched graph by graph"
        if self.replays and manifest.sizes:
            replay += " of its steps"
        self.description = f"{library} on {device.name}, {replay}"

    def workspace(self, graphs: list[str]) -> Workspace:
        Device.check_process()  # before the lock, which a thread of the parent may have held
        with self._lock:
            idle = self._idle[frozenset(graphs)]
            while len(idle) > MAX_IDLE_WORKSPACES:
                self._close(idle.popleft().resources)
            workspace = idle.pop() if idle else self._create(frozenset(graphs))
        workspace.reset()
        return _Lease(self, workspace, idle.append)

    def _create(self, graphs: frozenset[str]) -> DeviceWorkspace:
        self._open.append(resources := Resources(self.device))
        runners = {name: runner for name, runner in self._runners.items() if name in graphs}
        try:
            return DeviceWorkspace(resources, self.manifest, runners)
        except BackendError:
            self._close(resources)
            raise

    def _close(self, resources: Resources) -> None:
        self._open.remove(resources)
        resources.close()


class _Lease:
    """Hands its workspace back when dropped. That makes no CUDA call, so it is safe anywhere."""

    def __init__(
        self,
        backend: CudaBackend,
        workspace: DeviceWorkspace,
        give_back: Callable[[DeviceWorkspace], None],
    ) -> None:
        self._backend = backend  # a stream may outlive its extractor
        self.resize, self.clear = workspace.resize, workspace.clear
        self.write, self.run, self.read = workspace.write, workspace.run, workspace.read
        weakref.finalize(self, give_back, workspace)


def _close_all(opened: list[Resources]) -> None:
    while opened and not Device.inherited():
        opened.pop().close()
