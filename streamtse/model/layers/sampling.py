"""Top-k sampling from given random numbers, so that every backend draws the same tokens."""

import torch
from torch import Tensor


def sample(logits: Tensor, uniform: Tensor, top_k: Tensor, most: int) -> Tensor:
    """Draw from logits [slots, ..., classes] with `uniform` [slots, ...] in [0, 1).

    `top_k` [slots] may be anything from 1 (greedy) to `most`.
    """
    best, tokens = logits.topk(most)
    last = (top_k.view(-1, *[1] * (logits.ndim - 1)) - 1).clamp(min=0)  # an empty slot has 0
    ranks = torch.arange(most, device=logits.device)
    weights = torch.where(ranks <= last, (best - best[..., :1]).exp(), 0.0)
    # A cumulative sum, which TensorRT 10.4 would build as a loop.
    running = weights @ (ranks[:, None] <= ranks).float()
    rank = (running <= uniform[..., None] * running[..., -1:]).sum(-1, keepdim=True)
    return tokens.gather(-1, rank.minimum(last))[..., 0]
