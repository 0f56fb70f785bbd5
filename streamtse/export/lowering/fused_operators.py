"""The CPU's fused kernels, as modules for tracing.

Each exports as a placeholder node in our own domain, at which the graph is later split.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from streamtse.chunking import CODEC_HOP
from streamtse.export.lowering.operators import onnx_node
from streamtse.kernels.cpu import FUSED_LAYOUT, TILE, record_parts, rotary_cache_rows, tiles_for
from streamtse.kernels.cpu.weights import WeightsWriter
from streamtse.model.cache.layout import AttentionWindow
from streamtse.model.cache.ring import CachedAttention, CachePass, Tensors
from streamtse.model.codecs.mimi.convolutions import Convolutions
from streamtse.model.codecs.mimi.past import Past, Shapes
from streamtse.model.codecs.mimi.transformer import Transformer
from streamtse.model.layers.stack import EVERY, Attention, Stack
from streamtse.model.steps import Steps
from streamtse.runtime.backends.base import Array
from streamtse.runtime.kernel_specs import Call, Fused, KernelCall, StackSpec
from streamtse.runtime.manifest import FUSED_WEIGHTS

DOMAIN = "streamtse"


class KernelCache(CachedAttention):
    """The shape of a kernel's KV cache, [slots, heads, tiles, record bytes].

    The kernel itself writes and reads the cache, and holds the position tables.
    """

    table_parts, fixed_rows, query_parts = (), True, 1

    def __init__(self, attention: Attention, distances: range) -> None:
        nn.Module.__init__(self)

    def tables(self, span: slice) -> Tensors:
        return {}

    def pack(self, key: Tensor, value: Tensor) -> Tensors:
        if key.dtype == torch.uint8:  # from the kernel
            return {"records": key}
        slots, heads, positions, width = key.shape
        shape = (slots, heads, tiles_for(positions), record_parts(width)[1])
        return {"records": key.new_empty(shape, dtype=torch.uint8)}


def stored_values(records: Array, width: int) -> Array:
    """Dequantise the values in a kernel's KV cache, as [slots, heads, positions, width]."""
    start, leading = record_parts(width)[0], records.shape[:3]
    scales = records[..., start - 4 * TILE : start].copy().view(np.float32)
    quantised = records[..., start:].view(np.int8).reshape(*leading, -1, TILE // 2, TILE, 2)
    values = quantised.transpose(0, 1, 2, 4, 6, 3, 5).reshape(*leading, TILE, -1)[..., :width]
    return (values * scales[..., None]).reshape(*leading[:2], -1, width)


class FusedStack(nn.Module):
    """A `Stack` whose layers run as one kernel, from [slots, positions, inputs] to its outputs."""

    def __init__(self, name: str, stack: Stack) -> None:
        super().__init__()
        self.name, self.stack, self.config = name, stack, stack.config
        self.each_layer = stack.each_layer
        self.distances = range(1)  # grows to cover every pass that is traced

    def forward(self, x: Tensor, memory: Any, keep: slice = EVERY) -> Tensor:
        x, window = self.stack.embed(x), memory.attention_window
        self.distances = range(
            min(self.distances.start, window.distances.start),
            max(self.distances.stop, window.distances.stop),
        )
        only_last = keep is not EVERY and keep.stop is None
        kept = -keep.start if only_last else x.shape[1]
        inputs = x, _kernel_arguments(window, kept, x.shape[0])
        if isinstance(memory, CachePass):
            cached = memory.keep_caches()
        else:
            cached = False
            memory.layers += [(records, records) for records in self._new_caches(inputs)]
        shape = (x.shape[0], kept, self.config.width)
        y = onnx_node(
            f"{DOMAIN}::layers", inputs, x.dtype, shape, stack=self.name, cached=int(cached)
        )
        return self.stack.output(y if only_last else y[:, keep])

    def _new_caches(self, inputs: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
        """Each layer's KV cache for an enrolment, [slots, heads, tiles, record bytes]."""
        config, (slots, positions, _) = self.config, inputs[0].shape
        record_bytes = record_parts(config.width // config.heads)[1]
        shape = (slots, config.layers, config.heads, tiles_for(positions), record_bytes)
        return onnx_node(f"{DOMAIN}::cache", inputs, torch.uint8, shape, stack=self.name).unbind(1)


def _kernel_arguments(window: AttentionWindow, kept: int, slots: int) -> Tensor:
    """The attention window and the count of outputs, as integers [slots, arguments]."""
    layout = window.layout
    arguments = layout.prefix, layout.block, layout.blocks, *window[1:], kept
    zero = torch.zeros(slots, 1, dtype=torch.int64)
    columns = (x.view(-1, 1) if isinstance(x, Tensor) else x for x in arguments)
    return torch.cat([zero + column for column in columns], 1)


class FusedSeanet(nn.Module):
    """SEANet's decoder as one kernel, from [slots, frames, dimension] to [slots, samples]."""

    def forward(self, latents: Tensor) -> Tensor:
        shape = (latents.shape[0], latents.shape[1] * CODEC_HOP)
        return onnx_node(f"{DOMAIN}::seanet", [latents], latents.dtype, shape)


class FusedConvolutions(nn.Module):
    """Mimi's `Convolutions` as one kernel, which keeps all of their history in one buffer."""

    def __init__(self, convolutions: Convolutions) -> None:
        super().__init__()
        self.name, self.history = convolutions.name, convolutions.history_size
        self.output_shape = convolutions.output_shape

    def state_shapes(self) -> Shapes:
        return {}

    def caches(self, slots: int) -> Tensors:
        return {self.name: torch.empty(slots, self.history, device="meta")}

    def forward(self, x: Tensor, past: Past) -> Tensor:
        past.updates[self.name] = past.state[self.name]
        shape = (x.shape[0], *self.output_shape(x.shape[1]))
        return onnx_node(f"{DOMAIN}::mimi_convolutions", [x], x.dtype, shape, part=self.name)


class FusedTransformer(Transformer):
    """Mimi's `Transformer`, with its layers as one kernel and their KV caches in one buffer."""

    def __init__(self, transformer: Transformer) -> None:
        super().__init__(
            transformer.name, replace(transformer.config, layers=0), transformer.window
        )
        self.config = transformer.config

    def caches(self, slots: int, positions: int) -> Tensors:
        rows = rotary_cache_rows(self.layout(positions).capacity)
        shape = slots, self.config.layers, self.config.heads, 2, self.head_width, rows
        return {self.name: torch.empty(shape, device="meta")}

    def run_layers(
        self, x: Tensor, rotation: Tensor, mask: Tensor, start: Tensor, past: Past
    ) -> Tensor:
        past.updates[self.name] = past.state[self.name]
        inputs = x, rotation, mask, start
        return onnx_node(f"{DOMAIN}::mimi_transformer", inputs, x.dtype, x.shape, part=self.name)


def fused_form(name: str, module: nn.Module) -> nn.Module:
    """Return the module that exports the model's part `name` as a kernel."""
    match module:
        case Stack():
            return FusedStack(name, module)
        case Convolutions():
            return FusedConvolutions(module)
        case Transformer():
            return FusedTransformer(module)
    return FusedSeanet()


@torch.no_grad()
def write_weights(
    model: Any,
    lowered: Steps,
    formats: dict[str, str],
    calls: dict[str, list[Call]],
    folder: Path,
) -> Fused:
    """Write the kernels' weights into `folder`, and return their entry in the manifest.

    Call it after tracing, which finds the relative distances that each stack needs.
    """
    higher_precision = {
        model.get_submodule(name) for name, kind in formats.items() if kind != "int8"
    }
    stacks: dict[str, StackSpec] = {}
    with (folder / FUSED_WEIGHTS).open("wb") as file:
        writer, modules = WeightsWriter(file, higher_precision), list(lowered.modules())
        for fused in (x for x in modules if isinstance(x, FusedStack)):
            stack = model.get_submodule(fused.name)
            stacks[fused.name] = writer.stack(stack, fused.distances)
            if (entries := model.vocabularies().get(fused.name)) is not None:
                stacks[fused.name]["vocabulary"] = writer.vocabulary(stack, entries)
        if any(isinstance(x, FusedSeanet) for x in modules):
            return Fused(FUSED_LAYOUT, calls, stacks, *writer.seanet(model.codec.decoder))
        every_call = (x for graph in calls.values() for x in graph if isinstance(x, KernelCall))
        called = {call.options.get("part") for call in every_call}
        mimi = {
            part.name: writer.mimi(part)
            for part in model.modules()
            if isinstance(part, Convolutions | Transformer) and part.name in called
        }
    return Fused(FUSED_LAYOUT, calls, stacks, [], [], mimi)
