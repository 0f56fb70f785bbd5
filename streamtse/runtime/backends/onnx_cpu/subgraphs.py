"""Runs a graph that is cut into ONNX subgraphs and calls of the CPU's fused kernels."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from streamtse.errors import BackendError
from streamtse.runtime.backends.base import Array
from streamtse.runtime.backends.onnx_cpu.session import Session, run_session
from streamtse.runtime.kernel_specs import Fused, KernelCall, SubgraphCall
from streamtse.runtime.manifest import GraphSpec


def _ports(session: Session) -> list[list[str]]:
    """Return the names of a session's inputs, and those of its outputs."""
    sides = session.get().get_inputs(), session.get().get_outputs()
    return [[port.name for port in side] for side in sides]


class PartitionedGraphs:
    """The ONNX subgraphs and fused kernels of a bundle's partitioned graphs."""

    def __init__(
        self, folder: Path, fused: Fused, threads: int, load: Callable[[str], Session]
    ) -> None:
        try:
            from streamtse.kernels.cpu.runner import Kernels
        except ImportError as error:
            raise BackendError(
                f"This bundle needs Numba ({error}). Run: pip install numba."
            ) from error
        self.kernels, self.graphs = Kernels(folder, fused, threads), fused.calls
        names = (
            call.graph
            for calls in self.graphs.values()
            for call in calls
            if isinstance(call, SubgraphCall)
        )
        self._sessions = {name: load(name) for name in names}
        self._ports = {name: _ports(session) for name, session in self._sessions.items()}

    def decodes(self, graph: str) -> bool:
        """Return whether the fused decode loop runs this graph."""
        last = self.graphs[graph][-1] if graph in self.graphs else None
        return isinstance(last, KernelCall) and last.kernel == "decode"

    def run(self, graph: str, spec: GraphSpec, buffers: Mapping[str, Array]) -> None:
        """Run a graph's subgraphs and kernels in order, on one slot's buffers."""
        values = dict(buffers)
        for call in self.graphs[graph]:
            if isinstance(call, SubgraphCall):
                values |= self._run_onnx(call.graph, values)
            else:
                inputs = (values[name] for name in call.inputs)
                kernel = getattr(self.kernels, call.kernel)
                values[call.output] = kernel(buffers, *inputs, **call.options)
        for name in (*spec.outputs, *spec.updates):
            buffers[spec.updates.get(name, name)][...] = values[name]

    def decode(self, graph: str, spec: GraphSpec, buffers: Mapping[str, Array], steps: int) -> None:
        """Run `steps` decode steps in one call, on any number of slots' buffers."""
        locate, call = self.graphs[graph]
        assert isinstance(locate, SubgraphCall) and isinstance(call, KernelCall)
        windows: list[Array] = []
        for slot in range(len(buffers["frame"])):
            own = {name: buffers[name][slot : slot + 1] for name in self._ports[locate.graph][0]}
            windows += self._run_onnx(locate.graph, own).values()
        (logits,) = spec.outputs
        self.kernels.decode(buffers, np.concatenate(windows), call.options["stack"], logits, steps)

    def _run_onnx(self, name: str, values: Mapping[str, Array]) -> dict[str, Array]:
        inputs, outputs = self._ports[name]
        feed = {key: values[key] for key in inputs}
        results = run_session(self._sessions[name].get().run, outputs, feed)
        return dict(zip(outputs, results, strict=True))
