"""The CPU's fused kernels, as modules for tracing. Each leaves one node that `pieces` cuts out."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from streamtse.chunking import CODEC_HOP
from streamtse.export.operators import onnx_node
from streamtse.kernels.cpu_weights import WeightsWriter
from streamtse.model.ring import CachedAttention, CachePass, Tensors
from streamtse.model.stack import EVERY, Attention, Stack
from streamtse.model.steps import Steps
from streamtse.runtime.backends.base import Array
from streamtse.runtime.fused import TILE, record_parts, tiles_for
from streamtse.runtime.manifest import FUSED_WEIGHTS, Fused

DOMAIN = "streamtse"


class RecordCache(CachedAttention):
    """Only a cache's format: the kernel writes and reads it, and holds the position tables."""

    table_parts, fixed_rows, query_parts = (), True, 1

    def __init__(self, attention: Attention, distances: range) -> None:
        nn.Module.__init__(self)

    def tables(self, span: slice) -> Tensors:
        return {}

    def pack(self, key: Tensor, value: Tensor) -> Tensors:
        if key.dtype == torch.uint8:  # from the kernel
            return {"records": key}
        slots, heads, places, width = key.shape
        shape = (slots, heads, tiles_for(places), record_parts(width)[1])
        return {"records": key.new_empty(shape, dtype=torch.uint8)}


def stored_values(records: Array, width: int) -> Array:
    """A cache's values, [slots, heads, places, width]."""
    start, leading = record_parts(width)[0], records.shape[:3]
    scales = records[..., start - 4 * TILE : start].copy().view(np.float32)
    cells = records[..., start:].view(np.int8).reshape(*leading, -1, TILE // 2, TILE, 2)
    values = cells.transpose(0, 1, 2, 4, 6, 3, 5).reshape(*leading, TILE, -1)[..., :width]
    return (values * scales[..., None]).reshape(*leading[:2], -1, width)


class FusedStack(nn.Module):
    def __init__(self, name: str, stack: Stack) -> None:
        super().__init__()
        self.name, self.stack, self.config = name, stack, stack.config
        self.each_layer = stack.each_layer
        self.distances = range(1)  # grows to cover every pass that is traced

    def forward(self, x: Tensor, memory: Any, keep: slice = EVERY) -> Tensor:
        x, sight, config = self.stack.embed(x), memory.sight, self.config
        layout, needed = sight.layout, sight.distances
        self.distances = range(
            min(self.distances.start, needed.start), max(self.distances.stop, needed.stop)
        )
        only_last = keep is not EVERY and keep.stop is None
        kept = -keep.start if only_last else x.shape[1]
        numbers = layout.prefix, layout.block, layout.blocks, *sight[1:], kept
        zero = torch.zeros(len(x), 1, dtype=torch.int64)
        columns = (n.view(-1, 1) if isinstance(n, Tensor) else n for n in numbers)
        inputs = x, torch.cat([zero + column for column in columns], 1)
        cached = isinstance(memory, CachePass) and memory.keep_caches()
        if not isinstance(memory, CachePass):
            record = record_parts(config.width // config.heads)[1]
            shape = (len(x), config.layers, config.heads, tiles_for(x.shape[1]), record)
            caches = onnx_node(f"{DOMAIN}::cache", inputs, torch.uint8, shape, stack=self.name)
            memory.layers += [(records, records) for records in caches.unbind(1)]
        y = onnx_node(
            f"{DOMAIN}::layers", inputs, x.dtype, (len(x), kept, config.width), stack=self.name,
            cached=int(cached),
        )
        return self.stack.output(y if only_last else y[:, keep])


class FusedSeanet(nn.Module):
    def forward(self, latents: Tensor) -> Tensor:
        shape = (len(latents), latents.shape[1] * CODEC_HOP)
        return onnx_node(f"{DOMAIN}::seanet", [latents], latents.dtype, shape)


@torch.no_grad()
def write_weights(
    model: Any, lowered: Steps, formats: dict[str, str], pieces: dict[str, Any], folder: Path
) -> Fused:
    """After tracing, which shows the distances that each stack needs."""
    wide = {model.get_submodule(name) for name, kind in formats.items() if kind != "int8"}
    stacks: dict[str, Any] = {}
    with (folder / FUSED_WEIGHTS).open("wb") as file:
        writer, modules = WeightsWriter(file, wide), list(lowered.modules())
        for fused in (x for x in modules if isinstance(x, FusedStack)):
            stack = model.get_submodule(fused.name)
            stacks[fused.name] = writer.stack(stack, fused.distances)
            if (entries := model.vocabularies().get(fused.name)) is not None:
                stacks[fused.name]["vocabulary"] = writer.vocabulary(stack, entries)
        if any(isinstance(x, FusedSeanet) for x in modules):
            return Fused(pieces, stacks, *writer.seanet(model.codec.decoder))
    return Fused(pieces, stacks, [], [])
