"""A stream's KV cache: the reference's prefix, then a ring buffer with one block for each chunk."""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor, nn

from streamtse.model.cache.layout import AttentionMask, AttentionWindow, Layout, Positions
from streamtse.model.layers.stack import EVERY, Attention, Heads, Stack, relative_attention

Tensors = dict[str, Tensor]


class CachedAttention(nn.Module):
    """Defines one layer's KV cache format and its attention. Export targets subclass it."""

    table: Tensor
    table_parts: tuple[str, ...] = ("table",)
    fixed_rows = False  # whether the cache must always have its maximum size
    # A prefill splits its queries into this many groups, as each group then needs only a part of
    # the position table.
    query_parts = 4

    def __init__(self, attention: Attention, distances: range) -> None:
        super().__init__()
        self.register_buffer("table", attention.position_table(distances).detach())

    def tables(self, span: slice) -> Tensors:
        """Return the position tables by name, with their last axis cut to a span of distances."""
        return {"table": self.table[..., span]}

    def pack(self, key: Tensor, value: Tensor) -> Tensors:
        """Convert keys and values [slots, heads, positions, head_width] to named cache parts."""
        return {"key": key, "value": value}

    @staticmethod
    def row_axis(part: str) -> int:
        """Return the axis along which this part of the cache holds its positions."""
        return 2

    def write(self, part: str, cache: Tensor, new: Tensor, start: Tensor) -> Tensor:
        """Write `new` into `cache`, in place, from row `start` [slots] on."""
        return cache.scatter_(2, self.rows(new, start), new)

    @staticmethod
    def rows(new: Tensor, start: Tensor) -> Tensor:
        """Return scatter indices, shaped like `new`, that count up from row `start` [slots]."""
        rows = start[:, None] + torch.arange(new.shape[2], device=start.device)
        return rows[:, None, :, None].expand_as(new)

    def forward(self, heads: Heads, cache: Tensors, mask: AttentionMask) -> Tensor:
        """Attend over `cache`, which includes the tables. Return [slots, heads, queries, width]."""
        heads = heads._replace(key=cache["key"], value=cache["value"])
        return relative_attention(heads, cache["table"], mask)


class Ring(nn.Module):
    """Describes one stack's KV cache: its names, shapes and tables. Each stream owns the data."""

    def __init__(
        self, name: str, stack: Stack, layout: Layout, attention: type[CachedAttention]
    ) -> None:
        super().__init__()
        self.name, self.layout, self.config = name, layout, stack.config
        self.dtypes = [layer.attention.dtype for layer in stack.each_layer()]
        self.layers = [attention(layer.attention, layout.distances) for layer in stack.each_layer()]
        self.registered = nn.ModuleList(self.layers)
        self.cache_names = list(self.caches(1))

    def span(self, min_distance: int, end: int) -> slice:
        """Return the slice of the position tables for distances from `min_distance` up to `end`.

        It includes one spare entry, which masked keys may look up.
        """
        zero = -self.layout.distances.start
        return slice(zero + min_distance, zero + end + 1)

    def pack(self, layers: list[tuple[Tensor, Tensor]]) -> Tensors:
        """Convert each layer's keys and values to cache parts, under their names in the state."""
        return {
            f"{self.name}.{layer}.{part}": x
            for layer, (key, value) in enumerate(layers)
            for part, x in self.layers[layer].pack(key, value).items()
        }

    def caches(self, slots: int) -> Tensors:
        """Return every layer's cache parts by name, as meta tensors (shapes and types)."""
        config = self.config
        shape = (slots, config.heads, self.layout.capacity, config.width // config.heads)
        layers = [torch.empty(shape, dtype=dtype, device="meta") for dtype in self.dtypes]
        return self.pack([(empty, empty) for empty in layers])

    def convolution_state(self, slots: int) -> Tensors:
        """Return each convolution's history [slots, kernel - 1, width] as a named meta tensor."""
        if not self.config.conv_kernel:
            return {}
        shape = (slots, self.config.conv_kernel - 1, self.config.width)
        history = torch.empty(shape, device="meta")
        return {f"{self.name}.{layer}.history": history for layer in range(self.config.layers)}


def if_active(state: Mapping[str, Tensor], name: str, new: Tensor) -> Tensors:
    """Return `new` [slots, ...] as the update of state `name`. Inactive slots keep their value."""
    active = state["active"].view(-1, *[1] * (new.ndim - 1)) > 0
    return {name: torch.where(active, new, state[name])}


class CachePass:
    """One pass of a stack that writes its positions to the KV caches.

    After the pass, `updates` holds the state that it changed.
    """

    _start: Tensor  # the first row that it writes, [slots]

    def __init__(self, ring: Ring, state: Mapping[str, Tensor]) -> None:
        self.updates: Tensors = {}
        self._ring, self.state = ring, state

    def with_history(self, layer: int, x: Tensor, length: int) -> Tensor:
        """Refuse a convolution module, which only `RingPass` supports."""
        raise NotImplementedError("Only a ring keeps a convolution's history.")

    def keep_caches(self) -> bool:
        """Mark the caches as updated by a fused kernel, and return whether this pass has any."""
        if self.state:
            self.updates |= {name: self.state[name] for name in self._ring.cache_names}
        return bool(self.state)

    def _store(self, layer: int, packed: Tensors) -> Tensors:
        cached, cache = self._ring.layers[layer], {}
        for part, new in packed.items():
            name = f"{self._ring.name}.{layer}.{part}"
            cache[part] = cached.write(part, self.state[name], new, self._start)
            self.updates[name] = cache[part]
        return cache


class RingPass(CachePass):
    """One pass of a stack over `count` positions of the current block, from `offset` on.

    An inactive slot is computed too, but does no harm: it overwrites the chunk that has just left
    its attention window, and writes that block again when it next runs.
    """

    def __init__(
        self,
        ring: Ring,
        state: Mapping[str, Tensor],
        count: int,
        offset: Tensor | int = 0,
        padding: int = 0,
    ) -> None:
        super().__init__(ring, state)
        layout, self._chunk, self._count = ring.layout, state["position"], count
        self._prefix_length = state["prefix_length"] if layout.prefix else None
        length = 0 if self._prefix_length is None else self._prefix_length
        self.attention_window = AttentionWindow(
            layout, self._chunk, offset, length, padding, layout.bidirectional
        )

    # The rest is computed on first use, because kernels need only the attention window.

    @cached_property
    def _start(self) -> Tensor:  # type: ignore[override]
        layout, offset = self._ring.layout, self.attention_window.offset
        return layout.prefix + self._chunk % layout.blocks * layout.block + offset

    @cached_property
    def _queries(self) -> Positions:
        offsets = (torch.zeros_like(self._chunk) + self.attention_window.offset)[:, None]
        offsets = offsets + torch.arange(self._count, device=offsets.device)
        return Positions(self._chunk[:, None].expand_as(offsets), offsets)

    @cached_property
    def _mask(self) -> AttentionMask:
        layout, padding = self._ring.layout, self.attention_window.padding
        keys = layout.ring_positions(self._chunk)
        return layout.attention_mask(self._queries, keys, self._prefix_length, padding)

    @cached_property
    def _present(self) -> Tensor:
        position = self._queries.chunk * self._ring.layout.block + self._queries.offset
        return (position >= self.attention_window.padding)[:, :, None]

    def attend(self, layer: int, attention: Attention, heads: Heads, queries: slice) -> Tensor:
        """Implement `Memory.attend`, over the prefix and the ring."""
        cached = self._ring.layers[layer]
        cache = self._store(layer, cached.pack(heads.key, heads.value))
        return cached(heads, cache | cached.tables(EVERY), self._mask.rows(queries))

    def with_history(self, layer: int, x: Tensor, length: int) -> Tensor:
        """Implement `Memory.with_history`, and save the new history for the active slots."""
        name = f"{self._ring.name}.{layer}.history"
        x = torch.cat([self.state[name], x * self._present], 1)
        self.updates |= if_active(self.state, name, x[:, -length:])
        return x
