"""Top-k sampling from given random numbers, so that every backend draws the same tokens."""

import torch
from torch import Tensor


def sample(logits: Tensor, uniform: Tensor, top_k: Tensor, most: int) -> Tensor:
    """Draw from logits [slots, ..., classes] with `uniform` [slots, ...] in [0, 1).

    `top_k` [slots] may be anything from 1 (greedy) to `most`.
    """
    best, tokens = logits.topk(most)
    last = top_k.view(-1, *[1] * (logits.ndim - 1)) - 1
    allowed = torch.arange(most, device=logits.device) <= last
    running = torch.where(allowed, (best - best[..., :1]).exp(), 0.0).cumsum(-1)
    rank = (running <= uniform[..., None] * running[..., -1:]).sum(-1, keepdim=True)
    return tokens.gather(-1, rank.minimum(last))[..., 0]
