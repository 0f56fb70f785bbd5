"""The learned markers that separate the parts of a language model's input."""

import torch
from torch import Tensor


def marked(before: Tensor, marker: Tensor, *after: Tensor) -> Tensor:
    """Sequences [slots, places, width], joined with a marker after the first."""
    return torch.cat([before, marker.expand(before.shape[0], 1, -1), *after], 1)


def task_first(task: Tensor, previous: Tensor) -> Tensor:
    """Each frame reads the one before it. The first has none, and reads the task instead."""
    first = torch.arange(previous.shape[1], device=previous.device)[:, None] == 0
    return torch.where(first, task, previous)
