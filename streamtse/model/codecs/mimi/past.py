"""What a causal layer knows of the signal before its input."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

Shapes = dict[str, tuple[int, ...]]


class Past:
    """A stream's state during one chunk. With no state, the input is a whole signal.

    After the chunk, `updates` holds the state that it changed.
    """

    def __init__(self, state: Mapping[str, Tensor] | None = None) -> None:
        self.streaming, self.state = state is not None, {} if state is None else state
        self.updates: dict[str, Tensor] = {}

    def prepend(self, name: str, x: Tensor, count: int) -> Tensor:
        """Put the previous `count` steps before `x` [slots, ..., time]. They start as zeros."""
        if not count:
            return x
        if not self.streaming:
            return F.pad(x, (count, 0))
        x = torch.cat([self.state[name].to(x.dtype), x], -1)
        self.updates[name] = x[..., -count:].float()
        return x
