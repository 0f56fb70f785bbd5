"""Runs a model's cached steps in PyTorch: eagerly, compiled, or as CUDA graphs."""

from collections.abc import Sequence

import torch

from streamtse.export.onnx.interface import describe
from streamtse.model.steps import Steps
from streamtse.runtime.backends.base import BackendBase, Capabilities, Workspace, on_the_cpu
from streamtse.runtime.backends.cuda import ENTRY
from streamtse.runtime.backends.cuda.device import Device
from streamtse.runtime.backends.pool import WorkspacePool
from streamtse.runtime.backends.pytorch.workspace import GraphWorkspace, TorchWorkspace
from streamtse.runtime.manifest import Manifest


class TorchBackend(BackendBase):
    """Runs `steps` on the device that they are on, under the runtime's own chunk loop.

    The default is eager mode. `replays` captures each chunk as one CUDA graph, and `compiled`
    passes the steps through `torch.compile`. `kernel_parts` names the modules that run as kernels.
    """

    def __init__(
        self,
        steps: Steps,
        manifest: Manifest | None = None,
        replays: bool = False,
        compiled: bool = False,
        kernel_parts: Sequence[str] = (),
    ) -> None:
        self.steps, self.device = steps, steps.model.device
        self.manifest = manifest = manifest or describe(steps)[0]
        workers = ENTRY.capabilities.workers if replays else 1
        self.capabilities = Capabilities(True, graph_capture=replays, workers=workers)
        self._graphs = {name: getattr(steps, name) for name in manifest.graphs}
        if compiled:  # Enrolment is left eager: compiling it would double the wait.
            for name in manifest.stream_graphs:
                self._graphs[name] = torch.compile(self._graphs[name], options={"freezing": True})
        self.card = Device(self.device.index) if self.device.type == "cuda" else None
        where = on_the_cpu(torch.get_num_threads())
        if self.card:
            where = f"on {self.card.name}"
            # Each workspace reads the weights on its own stream. A wait for the whole device would
            # fail, and spoil the capture, if another extractor were capturing a graph.
            torch.cuda.current_stream(self.device).synchronize()
        mode = "CUDA graph replay" if replays else "compiled" if compiled else "eager"
        if replays and manifest.sizes:
            mode += " of its steps"
        precision = manifest.precision.upper()
        self.description = f"PyTorch {torch.__version__} {mode}, {precision}, {where}"
        if kernel_parts:
            self.description += f", with kernels for {', '.join(kernel_parts)}"
        self._pool = WorkspacePool()
        if replays:
            for graphs in (manifest.programs["enroll"], manifest.stream_graphs):
                self._pool.add(graphs, self._create(graphs))

    def workspace(self, graphs: list[str]) -> Workspace:
        """Return the buffers that these graphs read and write."""
        if self.card:
            Device.check_process()
        if not self.replays:
            return self._create(graphs)
        return self._pool.lend(self, graphs, self._create)

    def _create(self, graphs: list[str]) -> TorchWorkspace:
        kind = GraphWorkspace if self.replays else TorchWorkspace
        return kind(self.manifest, {name: self._graphs[name] for name in graphs}, self.device)
