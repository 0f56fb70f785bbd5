"""Lays a workspace's buffers out in one allocation."""

from collections.abc import Mapping

import numpy as np

from streamtse.runtime.backends.base import Array
from streamtse.runtime.tensor_spec import TensorSpec

ALIGNMENT = 256


class Arena:
    """Each buffer's aligned byte offset in one block of memory, and that block's size."""

    def __init__(self, buffers: dict[str, TensorSpec]) -> None:
        self.buffers, self.size = buffers, 0
        self.offsets: dict[str, int] = {}
        for name, spec in buffers.items():
            self.offsets[name] = self.size
            self.size += spec.nbytes + -spec.nbytes % ALIGNMENT

    def copies(self, updates: Mapping[str, str]) -> list[list[int]]:
        """[to, from, bytes] for each run of states that lie side by side, as their sources do."""
        runs: list[list[int]] = []
        for new, state in updates.items():
            size = self.buffers[state].nbytes + -self.buffers[state].nbytes % ALIGNMENT
            places = [self.offsets[state], self.offsets[new]]
            if runs and places == [start + runs[-1][2] for start in runs[-1][:2]]:
                runs[-1][2] += size
            else:
                runs.append([*places, size])
        return runs

    def views(self, memory: Array, sizes: Mapping[str, int]) -> dict[str, Array]:
        """Each buffer as an array over `memory`, from its first aligned byte."""
        start = -memory.ctypes.data % ALIGNMENT
        return {
            name: np.ndarray(spec.shape_at(sizes), spec.dtype, memory, start + self.offsets[name])
            for name, spec in self.buffers.items()
        }
