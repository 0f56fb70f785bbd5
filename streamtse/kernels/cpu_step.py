"""Lays a model's SELM out as the weights of the CPU's fused step, each task's together."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.calibration.int8 import SYMMETRIC_LIMIT, quantise
from streamtse.kernels.selm_step import embedding_constants
from streamtse.model.network import Network
from streamtse.model.startse import SELM_PADDING
from streamtse.model.startse_steps import StarSteps
from streamtse.model.steps import Steps
from streamtse.runtime.fused import TILE
from streamtse.runtime.manifest import FUSED_WEIGHTS

# A smaller SELM's steps take too little time to be worth loading Numba for.
MIN_WEIGHTS = 1_000_000


def supports(model: Network, formats: dict[str, str]) -> bool:
    kinds = {v for k, v in formats.items() if k.startswith("selm.") and k != "selm.input"}
    large = sum(map(torch.numel, model.selm.parameters())) >= MIN_WEIGHTS
    return large and kinds == {"int8"} and not model.config.selm.conv_kernel


@torch.no_grad()
def write_fused_step(model: Network, steps: Steps, folder: Path) -> dict[str, int]:
    """Save the weights in `folder`, and return the ring's layout."""
    selm, tasks, layout = model.selm, model.config.selm.heads, steps.selm_ring.layout
    lists: dict[str, list[Tensor]] = defaultdict(list)
    embedding, *first_norm = embedding_constants(model)
    lists["norms"].append(torch.stack(first_norm))

    def shared_out(x: Tensor, axis: int) -> Tensor:
        """Split one of the last two axes among the tasks, padded with zeros."""
        x = F.pad(x, (0, 0) * (-1 - axis) + (0, -x.shape[axis] % tasks))
        return x.unflatten(axis, (tasks, -1)).movedim(axis - 1, 0)

    def stored(linear: nn.Linear, outputs: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
        matrix, scale = quantise(linear.weight[outputs].T, 0, SYMMETRIC_LIMIT)
        return matrix, torch.stack([scale[0], linear.bias[outputs]])

    def by_outputs(name: str, linear: nn.Linear, order: Tensor | slice = slice(None)) -> None:
        for suffix, x in zip(("", "_affine"), stored(linear, order), strict=True):
            lists[name + suffix].append(shared_out(x, -1))

    def by_inputs(name: str, linear: nn.Linear) -> None:
        matrix, affine = stored(linear)
        lists[name].append(shared_out(matrix, -2))
        lists["summed_affine"].append(affine)

    by_head = torch.arange(3 * selm.config.width).view(3, tasks, -1).transpose(0, 1).flatten()
    for layer in selm.each_layer():
        attention, norms = layer.attention, (layer.attention_norm, layer.feed_forward_norm)
        lists["norms"] += [torch.stack([norm.weight, norm.bias]) for norm in norms]
        by_outputs("projections", attention.query_key_value, by_head)
        lists["query_biases"].append(
            torch.stack([attention.content_bias, attention.position_bias], 1)
        )
        table, scale = quantise(
            attention.position_table(range(layout.capacity)), 1, SYMMETRIC_LIMIT
        )
        lists["table"].append(table)
        lists["table_scale"].append(scale[:, 0])
        by_inputs("output", attention.output)
        by_outputs("expand", layer.expand)
        by_inputs("contract", layer.contract)
    lists["norms"].append(torch.stack([selm.output_norm.weight, selm.output_norm.bias]))
    by_outputs("logits", selm.output)
    weights = {k: x[0] if k.startswith("logits") else torch.stack(x) for k, x in lists.items()}
    for name, x in weights.items():
        if x.dtype == torch.int8:
            weights[name] = (
                F.pad(x, (0, -x.shape[-1] % TILE)).unflatten(-1, (-1, TILE)).transpose(-3, -2)
            )
    arrays = {k: x.contiguous().numpy() for k, x in (weights | {"embedding": embedding}).items()}
    np.savez(folder / FUSED_WEIGHTS, allow_pickle=False, **arrays)
    prompt = steps.chunking.mel_frames + 1 if isinstance(steps, StarSteps) else 0
    sizes = {name: getattr(layout, name) for name in ("prefix", "block", "blocks")}
    return sizes | {"prompt": prompt, "padding": SELM_PADDING}
