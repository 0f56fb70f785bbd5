"""What a band-split network carries from one chunk to the next."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


class Memory:
    """Gives each layer its state from the last chunk, and collects the new state by name.

    With no `state`, every layer starts from zeros, as at the start of a stream.
    """

    def __init__(self, state: Mapping[str, Tensor] | None = None) -> None:
        self._state = state
        self.updates: dict[str, Tensor] = {}

    def read(self, name: str, like: Tensor, *shape: int) -> Tensor:
        """A piece of state [slots, *shape], where `like` has the slots and the type."""
        return like.new_zeros(len(like), *shape) if self._state is None else self._state[name]

    def with_history(self, name: str, x: Tensor, length: int) -> Tensor:
        """Put the `length` frames that came before in front of `x` [slots, frames, width]."""
        x = torch.cat([self.read(name, x, length, x.shape[2]), x], 1)
        self.updates[name] = x[:, -length:]
        return x

    def recur(self, name: str, lstm: nn.Module, x: Tensor, hidden: int) -> Tensor:
        """Run an LSTM on from where it stopped, over `x` [slots, frames, sequences, width]."""
        (slots, _, sequences, _), names = x.shape, (f"{name}.hidden", f"{name}.cell")
        before = [self.read(key, x, sequences, hidden).reshape(1, -1, hidden) for key in names]
        output, after = lstm(x.transpose(0, 1).flatten(1, 2), tuple(before))
        for key, part in zip(names, after, strict=True):
            self.updates[key] = part.reshape(slots, sequences, hidden)
        return output.unflatten(1, (slots, sequences)).transpose(0, 1)
