"""The learned markers that separate the parts of a language model's input."""

import torch
from torch import Tensor


def marked(before: Tensor, marker: Tensor, *after: Tensor) -> Tensor:
    """Concatenate sequences [slots, positions, width], with `marker` [width] after the first."""
    return torch.cat([before, marker.expand(before.shape[0], 1, -1), *after], 1)


def task_first(task: Tensor, previous: Tensor) -> Tensor:
    """Replace the first of the embeddings [slots, frames, width] by `task` [width].

    Each frame's input is the frame before it. The first has none, so it reads the task marker.
    """
    first = torch.arange(previous.shape[1], device=previous.device)[:, None] == 0
    return torch.where(first, task, previous)
