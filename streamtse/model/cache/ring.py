"""A stack's memory in a stream: the pinned prefix, then a ring of one block for each chunk."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from streamtse.model.cache.layout import AttentionMask, AttentionWindow, Layout, Positions
from streamtse.model.layers.stack import EVERY, Attention, Heads, Stack, relative_attention

Tensors = dict[str, Tensor]


class CachedAttention(nn.Module):
    """One layer's cache format, and attention over it. Export targets override the methods."""

    table: Tensor
    table_parts: tuple[str, ...] = ("table",)
    fixed_rows = False  # whether a cache must always be of its largest size
    # A passage's queries are taken in this many runs. Each needs a shorter span of distances.
    query_parts = 4

    def __init__(self, attention: Attention, distances: range) -> None:
        super().__init__()
        self.register_buffer("table", attention.position_table(distances).detach())

    def tables(self, span: slice) -> Tensors:
        """What attention reads for a span of distances, on the last axis."""
        return {"table": self.table[..., span]}

    def pack(self, key: Tensor, value: Tensor) -> Tensors:
        """The parts of the cache that stand for these places."""
        return {"key": key, "value": value}

    @staticmethod
    def row_axis(part: str) -> int:
        return 2

    def write(self, part: str, cache: Tensor, new: Tensor, start: Tensor) -> Tensor:
        """Put `new` into `cache`, in place, from row `start` [slots] on."""
        return cache.scatter_(2, self.rows(new, start), new)

    @staticmethod
    def rows(new: Tensor, start: Tensor) -> Tensor:
        rows = start[:, None] + torch.arange(new.shape[2], device=start.device)
        return rows[:, None, :, None].expand_as(new)

    def forward(self, heads: Heads, cache: Tensors, view: AttentionMask) -> Tensor:
        heads = heads._replace(key=cache["key"], value=cache["value"])
        return relative_attention(heads, cache["table"], view)


class Ring(nn.Module):
    """What is fixed about one stack's cache. The state itself belongs to each stream."""

    def __init__(
        self, name: str, stack: Stack, layout: Layout, attention: type[CachedAttention]
    ) -> None:
        super().__init__()
        self.name, self.layout, self.config = name, layout, stack.config
        self.dtypes = [layer.attention.dtype for layer in stack.each_layer()]
        self.layers = [attention(layer.attention, layout.distances) for layer in stack.each_layer()]
        self.registered = nn.ModuleList(self.layers)
        self.cache_names = list(self.caches(1))

    def span(self, least: int, end: int) -> slice:
        """Where these distances are in the tables, with one more that hidden keys may look up."""
        zero = -self.layout.distances.start
        return slice(zero + least, zero + end + 1)

    def pack(self, layers: list[tuple[Tensor, Tensor]]) -> Tensors:
        """Name each layer's keys and values as state."""
        return {
            f"{self.name}.{layer}.{part}": x
            for layer, (key, value) in enumerate(layers)
            for part, x in self.layers[layer].pack(key, value).items()
        }

    def caches(self, slots: int) -> Tensors:
        config = self.config
        shape = (slots, config.heads, self.layout.capacity, config.width // config.heads)
        layers = [torch.empty(shape, dtype=dtype, device="meta") for dtype in self.dtypes]
        return self.pack([(places, places) for places in layers])

    def convolution_state(self, slots: int) -> Tensors:
        if not self.config.conv_kernel:
            return {}
        shape = (slots, self.config.conv_kernel - 1, self.config.width)
        history = torch.empty(shape, device="meta")
        return {f"{self.name}.{layer}.history": history for layer in range(self.config.layers)}


def if_active(state: Mapping[str, Tensor], name: str, new: Tensor) -> Tensors:
    """Update a piece of state, except in the slots that sit this chunk out."""
    active = state["active"].view(-1, *[1] * (new.ndim - 1)) > 0
    return {name: torch.where(active, new, state[name])}


class CachePass:
    """One pass of a stack that adds its places to the caches, from row `start` [slots] on."""

    def __init__(self, ring: Ring, state: Mapping[str, Tensor], start: Tensor) -> None:
        self.updates: Tensors = {}
        self._ring, self._state, self._start = ring, state, start

    def with_history(self, layer: int, x: Tensor, length: int) -> Tensor:
        raise NotImplementedError("Only a ring keeps a convolution's history.")

    def keep_caches(self) -> bool:
        """For a kernel that writes them itself: name the caches as updated, if there are any."""
        if self._state:
            self.updates |= {name: self._state[name] for name in self._ring.cache_names}
        return bool(self._state)

    def _store(self, layer: int, packed: Tensors) -> Tensors:
        cached, cache = self._ring.layers[layer], {}
        for part, new in packed.items():
            name = f"{self._ring.name}.{layer}.{part}"
            cache[part] = cached.write(part, self._state[name], new, self._start)
            self.updates[name] = cache[part]
        return cache


class RingPass(CachePass):
    """One pass of a stack over `count` places of the current block, from `offset` on.

    An inactive slot needs no scratch block: it writes over the chunk that has just left its
    sight, and writes there again when it next runs.
    """

    def __init__(
        self,
        ring: Ring,
        state: Mapping[str, Tensor],
        count: int,
        offset: Tensor | int = 0,
        padding: int = 0,
    ) -> None:
        layout, chunk = ring.layout, state["position"]
        offsets = (torch.zeros_like(chunk) + offset)[:, None]
        offsets = offsets + torch.arange(count, device=chunk.device)
        queries = Positions(chunk[:, None].expand_as(offsets), offsets)
        prefix_length = state["prefix_length"] if layout.prefix else None
        super().__init__(ring, state, layout.prefix + chunk % layout.blocks * layout.block + offset)
        self._view = layout.view(queries, layout.ring_positions(chunk), prefix_length, padding)
        length = 0 if prefix_length is None else prefix_length
        self.attention_window = AttentionWindow(layout, chunk, offset, length, padding, layout.seen)
        self._present = (queries.chunk * layout.block + queries.offset >= padding)[:, :, None]

    def attend(self, layer: int, attention: Attention, heads: Heads, queries: slice) -> Tensor:
        cached = self._ring.layers[layer]
        cache = self._store(layer, cached.pack(heads.key, heads.value))
        return cached(heads, cache | cached.tables(EVERY), self._view.rows(queries))

    def with_history(self, layer: int, x: Tensor, length: int) -> Tensor:
        name = f"{self._ring.name}.{layer}.history"
        x = torch.cat([self._state[name], x * self._present], 1)
        self.updates |= if_active(self._state, name, x[:, -length:])
        return x
