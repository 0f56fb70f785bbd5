"""Top-k sampling from given random numbers, so that every backend draws the same tokens."""

import torch
from torch import Tensor


def sample(logits: Tensor, uniform: Tensor, top_k: Tensor, max_top_k: int) -> Tensor:
    """Sample tokens [slots, ...] from logits [slots, ..., classes].

    `uniform` [slots, ...] holds a random number in [0, 1) for each token. `top_k` [slots] may be
    anything from 1 (greedy) to `max_top_k`.
    """
    best, tokens = logits.topk(max_top_k)
    last = (top_k.view(-1, *[1] * (logits.ndim - 1)) - 1).clamp(min=0)  # an empty slot has 0
    ranks = torch.arange(max_top_k, device=logits.device)
    weights = torch.where(ranks <= last, (best - best[..., :1]).exp(), 0.0)
    # A cumulative sum as a matrix product, because TensorRT 10.4 would build CumSum as a loop.
    running = weights @ (ranks[:, None] <= ranks).float()
    rank = (running <= uniform[..., None] * running[..., -1:]).sum(-1, keepdim=True)
    return tokens.gather(-1, rank.minimum(last))[..., 0]
