"""The shape and type of a buffer, as a manifest records them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from streamtse.chunking import DynamicAxis


@dataclass(frozen=True)
class TensorSpec:
    """Describes a buffer. If it has a dynamic axis, `shape` is the largest that it can be."""

    shape: list[int]
    dtype: str
    dynamic_axis: DynamicAxis | None = None

    def shape_at(self, sizes: Mapping[str, int]) -> list[int]:
        """Return the shape that the buffer has when the named sizes have these values."""
        if not self.dynamic_axis:
            return self.shape
        axis, size, scale, extra = self.dynamic_axis
        return [*self.shape[:axis], sizes[size] * scale + extra, *self.shape[axis + 1 :]]

    @property
    def nbytes(self) -> int:
        """The buffer's size in bytes, at its largest."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def with_slots(spec: TensorSpec, slots: int) -> TensorSpec:
    """Return the spec of the same tensor for a batch of `slots` streams."""
    return replace(spec, shape=[slots, *spec.shape[1:]])
