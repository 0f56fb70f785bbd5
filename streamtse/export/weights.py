"""One weights file for all of a bundle's graphs, with each tensor in it once."""

import hashlib
from pathlib import Path

import onnx_ir as ir

from streamtse.runtime.manifest import WEIGHTS

INLINE_BYTES = 16_384  # shapes, axes, biases and scales stay in the graph
ALIGNMENT = 64


class WeightsFile:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: dict[bytes, int] = {}
        (folder / WEIGHTS).write_bytes(b"")

    def save(self, model: ir.Model, name: str) -> None:
        """Write a graph as `name`.onnx, moving its weights to the shared file."""
        with (self._folder / WEIGHTS).open("ab") as file:
            for key, value in model.graph.initializers.items():
                tensor = value.const_value
                if tensor is None or tensor.nbytes <= INLINE_BYTES:
                    continue
                data = tensor.tobytes()
                digest = hashlib.sha256(data).digest()
                if digest not in self._offsets:
                    file.write(bytes(-file.tell() % ALIGNMENT))
                    self._offsets[digest] = file.tell()
                    file.write(data)
                value.const_value = ir.ExternalTensor(
                    WEIGHTS, self._offsets[digest], len(data), tensor.dtype,
                    shape=ir.Shape(tensor.shape.numpy()), name=key, base_dir=self._folder,
                )  # fmt: skip
        ir.save(model, self._folder / f"{name}.onnx")
