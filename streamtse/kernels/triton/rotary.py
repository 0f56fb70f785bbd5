"""Runs Mimi's transformer, with its rotary positions and sliding window, as Triton kernels."""

import torch
from torch import Tensor

from streamtse.kernels.triton import sequence
from streamtse.kernels.triton.common import FIELDS
from streamtse.kernels.triton.launcher import Launcher, State, span
from streamtse.kernels.triton.operations import Cache, add_attended, attend, project
from streamtse.model.codecs.mimi.transformer import Transformer


def rotary_pass(
    transformer: Transformer,
    launch: Launcher,
    state: State,
    x: Tensor,
    chunk: Tensor,
    rotation: Tensor,
) -> Tensor:
    """Do what `Transformer.cached` does, for a transformer whose linear layers are FP16."""
    (slots, count, width), layout = x.shape, transformer.layout(x.shape[1])
    residual = launch.empty(x, slots, count, width)
    window = launch.empty(x, slots, FIELDS.value, dtype=torch.int32)
    launch(
        sequence.begin_rotary,
        (count, slots),
        *(x, residual, window, chunk, state["active"]),
        WIDTH=width,
        WIDTH_SPAN=span(width),
        BLOCK=layout.block,
        BLOCKS=layout.blocks,
    )
    for index, layer in enumerate(transformer.chain):
        name = f"{transformer.name}.{index}"
        cache = Cache(state[f"{name}.key"], state[f"{name}.value"], window, layout)
        heads = project(launch, residual, layer.attention_norm, layer.attention.query_key_value)
        queries = launch.empty(x, slots, count, width, dtype=torch.float16)
        launch(
            sequence.rotate,
            (count, slots),
            *(heads, rotation, queries, *cache[:3]),
            **cache.sizes,
            WIDTH_SPAN=span(width),
        )
        attended = attend(launch, queries, cache, None, reach=transformer.window)
        add_attended(launch, attended, layer.attention.output, residual, layer.attention_scale)
        norm, scale = layer.feed_forward_norm, layer.feed_forward_scale
        expanded = project(launch, residual, norm, layer.expand, torch.float16, "gelu")
        project(launch, expanded, None, layer.contract, residual, scale=scale)
    return residual
