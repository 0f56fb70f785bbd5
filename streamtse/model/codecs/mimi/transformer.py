"""Mimi's transformer: rotary positions, and a sliding window that a ring KV cache holds."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.model.cache.layout import MASKED, Layout
from streamtse.model.cache.ring import CachedAttention, Tensors
from streamtse.model.codecs.mimi.past import Past, Shapes
from streamtse.model.layers.stack import StackConfig

ROTARY_BASE = 10_000.0
# Takes one layer's new keys and values, and returns all that its queries may attend to.
Remember = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class CacheWrite(nn.Module):
    """Writes rows of a KV cache in place. An export replaces it with its target's operator."""

    def forward(self, cache: Tensor, new: Tensor, start: Tensor) -> Tensor:
        """Write `new` into `cache` [slots, heads, rows, head_width], from row `start` [slots]."""
        return cache.scatter_(2, CachedAttention.rows(new, start), new)


class RotaryAttention(nn.Module):
    """Multi-head self-attention, whose queries and keys are rotated by their positions."""

    def __init__(self, config: StackConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.dtype = torch.float32  # of its KV cache; an export may set FP16
        self.query_key_value = nn.Linear(config.width, 3 * config.width)
        self.output = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor, rotation: Tensor, mask: Tensor, remember: Remember) -> Tensor:
        """Map [slots, positions, width] to the same shape.

        `rotation` is [slots or 1, positions, head_width]: cosines, and then sines.
        """
        heads = self.query_key_value(x).unflatten(2, (3 * self.heads, -1)).transpose(1, 2)
        turned, value = heads.split([2 * self.heads, self.heads], 1)
        (real, imaginary), (cos, sin) = turned.chunk(2, 3), rotation[:, None].chunk(2, 3)
        turned = torch.cat([real * cos - imaginary * sin, imaginary * cos + real * sin], 3)
        query, key = turned.to(value.dtype).chunk(2, 1)
        attended = F.scaled_dot_product_attention(query, *remember(key, value), mask.to(key.dtype))
        return self.output(attended.transpose(1, 2).flatten(2))


class RotaryLayer(nn.Module):
    """Attention and a feed-forward network, each scaled by channel before it is added."""

    def __init__(self, config: StackConfig) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.width)
        self.attention = RotaryAttention(config)
        self.attention_scale = nn.Parameter(torch.ones(config.width))
        self.feed_forward_norm = nn.LayerNorm(config.width)
        self.expand = nn.Linear(config.width, config.feed_forward)
        self.contract = nn.Linear(config.feed_forward, config.width)
        self.feed_forward_scale = nn.Parameter(torch.ones(config.width))

    def forward(self, x: Tensor, rotation: Tensor, mask: Tensor, remember: Remember) -> Tensor:
        """Map [slots, positions, width] to the same shape."""
        attended = self.attention(self.attention_norm(x), rotation, mask, remember)
        x = x + self.attention_scale * attended
        hidden = F.gelu(self.expand(self.feed_forward_norm(x)))
        return x + self.feed_forward_scale * self.contract(hidden)


class Transformer(nn.Module):
    """Each position attends to the latest `window`, its own included."""

    def __init__(self, name: str, config: StackConfig, window: int) -> None:
        super().__init__()
        self.name, self.config, self.window = name, config, window
        self.head_width = config.width // config.heads
        self.chain = [RotaryLayer(config) for _ in range(config.layers)]
        self.layers = nn.ModuleList(self.chain)
        self.write = CacheWrite()

    def layout(self, positions: int) -> Layout:
        """The smallest ring that holds the window of each of a chunk's `positions`."""
        return Layout(positions, math.ceil((self.window - 1) / positions) + 1)

    def state_shapes(self) -> Shapes:
        """A stream's count of chunks, and the angles of its next position. Both wrap round."""
        return {f"{self.name}.chunk": (), f"{self.name}.phase": (self.head_width // 2,)}

    def caches(self, slots: int, positions: int) -> Tensors:
        """Return the KV caches for chunks of `positions`, as meta tensors (shapes and types)."""
        shape = slots, self.config.heads, self.layout(positions).capacity, self.head_width
        return {
            f"{self.name}.{index}.{part}": torch.empty(
                shape, dtype=x.attention.dtype, device="meta"
            )
            for index, x in enumerate(self.chain)
            for part in ("key", "value")
        }

    def forward(self, x: Tensor, past: Past) -> Tensor:
        """Map [slots, positions, width] to the same shape."""
        count = x.shape[1]
        if not past.streaming:
            position = torch.arange(count, device=x.device)
            rotation = _rotation(self._angles(count, x.device)[None])
            mask = self._mask((position[:, None] - position)[None])
            for layer in self.chain:
                x = layer(x, rotation, mask, lambda key, value: (key, value))
            return x
        names = f"{self.name}.chunk", f"{self.name}.phase"
        chunk, blocks = past.state[names[0]], self.layout(count).blocks
        angles = past.state[names[1]][:, None] + self._angles(count + 1, x.device)
        # Only differences of angles matter, so wrapping them keeps an endless stream exact.
        phase = angles[:, -1] - math.tau * (angles[:, -1] / math.tau).floor()
        following = torch.where(chunk + 1 < 2 * blocks, chunk + 1, float(blocks))
        past.updates |= {names[0]: following, names[1]: phase}
        return self.cached(x, chunk.long(), _rotation(angles[:, :-1]), past)

    def cached(self, x: Tensor, chunk: Tensor, rotation: Tensor, past: Past) -> Tensor:
        """Mask chunk number `chunk` [slots] against the ring, and run the layers on it."""
        layout = self.layout(x.shape[1])
        keys, start = layout.ring_positions(chunk), chunk % layout.blocks * layout.block
        behind = (chunk[:, None] - keys.chunk) * layout.block - keys.offset
        behind = torch.where(keys.chunk >= 0, behind, self.window)  # not yet written
        mask = self._mask(behind[:, None] + torch.arange(layout.block, device=x.device)[:, None])
        return self.run_layers(x, rotation, mask, start, past)

    def run_layers(
        self, x: Tensor, rotation: Tensor, mask: Tensor, start: Tensor, past: Past
    ) -> Tensor:
        """Run the layers, writing their KV caches from row `start` [slots] on."""

        def remember(index: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            names = f"{self.name}.{index}.key", f"{self.name}.{index}.value"
            for name, new in zip(names, (key, value), strict=True):
                past.updates[name] = self.write(past.state[name], new, start)
            return past.updates[names[0]], past.updates[names[1]]

        for index, layer in enumerate(self.chain):
            x = layer(x, rotation, mask, partial(remember, index))
        return x

    def _mask(self, distance: Tensor) -> Tensor:
        return torch.where((distance >= 0) & (distance < self.window), 0.0, MASKED)[:, None]

    def _angles(self, count: int, device: torch.device) -> Tensor:
        """The angles [count, head_width / 2] of the first positions, within one turn."""
        position = torch.arange(count, dtype=torch.float64, device=device)
        pair = torch.arange(0, self.head_width, 2, dtype=torch.float64, device=device)
        turns = position[:, None] * ROTARY_BASE ** (-pair / self.head_width) / math.tau
        return ((turns - turns.floor()) * math.tau).float()


def _rotation(angles: Tensor) -> Tensor:
    return torch.cat([angles.cos(), angles.sin()], 2)
