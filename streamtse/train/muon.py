"""The Muon optimiser, batched over matrices of one shape.

`torch.optim.Muon` works matrix by matrix in bfloat16. That is a thousand launches a step on a GPU,
and seconds a step on a CPU without bfloat16 instructions.
"""

from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
# The typical size of an AdamW update, so that both optimisers take similar rates.
UPDATE_RMS = 0.2


def has_native_bf16(on_gpu: bool) -> bool:
    """Say whether the hardware computes in bfloat16. Emulated, it is slower than FP32."""
    if on_gpu:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of [count, rows, columns] towards 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).contiguous()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class MuonAdamW(torch.optim.AdamW):
    """Groups marked `muon` hold weights of one shape. The rest are left to AdamW.

    It is one optimiser because FP16's loss scaler steps, and skips, only one at a time.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Update the Muon groups, and then the others."""
        for group in self.param_groups:
            if group["muon"]:
                self._orthogonal_step(group["params"], group["lr"], group["weight_decay"])
        super().step()

    def _orthogonal_step(self, weights: list[Any], rate: float, weight_decay: float) -> None:
        dtype = torch.bfloat16 if has_native_bf16(weights[0].is_cuda) else torch.float32
        gradient, state = torch.stack([x.grad.flatten(1) for x in weights]), self.state[weights[0]]
        if not state:  # AdamW's loader wants a `step` in every state
            state |= {"momentum": torch.zeros_like(gradient), "step": torch.zeros(())}
        momentum = state["momentum"].lerp_(gradient, 1 - MOMENTUM)
        update = orthogonalise(gradient.lerp(momentum, MOMENTUM).to(dtype)).float()
        update = update * (rate * UPDATE_RMS * max(update.shape[1:]) ** 0.5)
        torch._foreach_mul_(weights, 1 - rate * weight_decay)
        torch._foreach_sub_(weights, update.reshape(-1, *weights[0].shape).unbind())
        for x in weights:
            x.grad = None  # so that AdamW passes it by
