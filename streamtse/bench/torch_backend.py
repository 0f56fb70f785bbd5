"""The baseline: the same cached steps in PyTorch eager, under the same chunk loop."""

from collections.abc import Sequence

import torch

from streamtse.export.interface import START, describe
from streamtse.model.steps import Steps
from streamtse.runtime.backends.base import Array, corner


class TorchBackend:
    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.manifest, _ = describe(steps, "in memory", "", "fp32")
        self.description = f"PyTorch {torch.__version__} eager, FP32, on the CPU, {torch.get_num_threads()} threads"

    def workspace(self, graphs: list[str]) -> "TorchWorkspace":
        return TorchWorkspace(self, graphs)


class TorchWorkspace:
    def __init__(self, backend: TorchBackend, graphs: list[str]) -> None:
        self._steps = backend.steps
        self._suffix = START if graphs == backend.manifest.programs["enroll"] else ""
        self._tensors = {
            name: torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype))
            for name, spec in backend.manifest.buffers(graphs).items()
        }

    @torch.inference_mode()
    def write(self, name: str, values: Array) -> None:
        self._tensors[name][corner(values.shape)] = torch.tensor(values)

    @torch.inference_mode()
    def run(self, graphs: Sequence[str]) -> None:
        for graph in graphs:
            for name, value in getattr(self._steps, graph)(self._tensors).items():
                self._tensors[name + self._suffix] = value

    def read(self, name: str) -> Array:
        return self._tensors[name].numpy().copy()
