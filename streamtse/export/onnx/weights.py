"""One weights file for all of a bundle's graphs, with each tensor in it once."""

import hashlib
from pathlib import Path

import onnx_ir as ir

from streamtse.runtime.manifest import WEIGHTS

INLINE_BYTES = 16_384  # shapes, axes, biases and scales stay in the graph
ALIGNMENT = 64


class WeightsFile:
    """Saves graphs into a bundle's folder, and their weights into the one file that they share."""

    def __init__(self, folder: Path, inline_bytes: int = INLINE_BYTES) -> None:
        self._folder, self._inline_bytes = folder, inline_bytes
        self._offsets: dict[bytes, int] = {}  # by the hash of the tensor's bytes
        (folder / WEIGHTS).write_bytes(b"")

    def save(self, model: ir.Model, name: str) -> None:
        """Write a graph as `name`.onnx, moving its weights to the shared file."""
        for key, value in model.graph.initializers.items():
            tensor = value.const_value
            if tensor is not None and tensor.nbytes > self._inline_bytes:
                value.const_value = ir.ExternalTensor(
                    WEIGHTS,
                    self._store(tensor.tobytes()),
                    tensor.nbytes,
                    tensor.dtype,
                    shape=ir.Shape(tensor.shape.numpy()),
                    name=key,
                    base_dir=self._folder,
                )
        ir.save(model, self._folder / f"{name}.onnx")

    def _store(self, data: bytes) -> int:
        """Return the offset of `data` in the file, appending it if it is new."""
        digest = hashlib.sha256(data).digest()
        if digest not in self._offsets:
            with (self._folder / WEIGHTS).open("ab") as file:
                file.write(bytes(-file.tell() % ALIGNMENT))
                self._offsets[digest] = file.tell()
                file.write(data)
        return self._offsets[digest]
