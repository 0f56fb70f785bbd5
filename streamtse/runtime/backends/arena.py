"""Lays a workspace's buffers out in one allocation."""

from collections.abc import Mapping

import numpy as np

from streamtse.runtime.backends.base import Array
from streamtse.runtime.manifest import TensorSpec

ALIGNMENT = 256


class Arena:
    def __init__(self, buffers: dict[str, TensorSpec]) -> None:
        self.buffers, self.size = buffers, 0
        self.offsets: dict[str, int] = {}
        for name, spec in buffers.items():
            self.offsets[name] = self.size
            self.size += spec.nbytes + -spec.nbytes % ALIGNMENT

    def views(self, memory: Array, sizes: Mapping[str, int]) -> dict[str, Array]:
        """Each buffer as an array over `memory`, from its first aligned byte."""
        start = -memory.ctypes.data % ALIGNMENT
        return {
            name: np.ndarray(spec.shape_at(sizes), spec.dtype, memory, start + self.offsets[name])
            for name, spec in self.buffers.items()
        }
