"""Plans the launches of linear layers and attention, which every kind of transformer shares.

Layers and norms are given as `narrowed_for_gpu` leaves them, each inside a `WithDtype`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from triton import cdiv

from streamtse.kernels.triton import attention, linear
from streamtse.kernels.triton.launcher import SMALLEST_TILE, Launcher, span
from streamtse.model.cache.layout import Layout
from streamtse.model.layers.stack import EVERY

# Idle slots read no keys, so attention is split as if a batch had no more than these in use.
BUSY_SLOTS = 4


class Cache(NamedTuple):
    """One layer's KV cache, and what attention needs in order to read it."""

    keys: Tensor  # [slots, heads, capacity, head_width]
    values: Tensor
    window: Tensor  # [slots, FIELDS]
    layout: Layout

    @property
    def sizes(self) -> dict[str, Any]:
        """The compile-time sizes of every kernel that uses the cache."""
        _, heads, capacity, head = self.keys.shape
        prefix = self.layout.prefix
        return {"HEADS": heads, "HEAD": head, "PREFIX": prefix, "RING": capacity - prefix}

    @property
    def table_sizes(self) -> dict[str, Any]:
        """The compile-time sizes of its table of relative positions."""
        return {"DISTANCES": len(self.layout.distances), "ZERO": -self.layout.distances.start}


class Attended(NamedTuple):
    """Attention over each part of the keys, which is yet to be merged."""

    partial: Tensor  # [slots, positions, parts, heads, head_width]
    log_sums: Tensor  # [slots, positions, parts, heads]


def unwrapped(module: Any) -> Any:
    """Return the layer inside a `WithDtype`."""
    return module.layer


def project(
    launch: Launcher,
    x: Tensor,
    norm: nn.Module | None,
    layer: nn.Module,
    onto: Tensor | torch.dtype = torch.float32,
    activation: str = "none",
    scale: Tensor | None = None,
    keep: slice = EVERY,
) -> Tensor:
    """Apply a norm and a linear layer to `x` [slots, positions, inputs], at `keep`.

    The result is activated, multiplied by `scale` [outputs], and added `onto` a tensor. Given a
    type instead, it is a new tensor of that type.
    """
    weight, bias, kept = unwrapped(layer).weight, unwrapped(layer).bias, range(x.shape[1])[keep]
    (outputs, inputs), rows = weight.shape, len(x) * len(kept)
    if isinstance(onto, Tensor):
        out = onto
    else:
        out = launch.empty(x, len(x), len(kept), outputs, dtype=onto)
    affine = norm and unwrapped(norm)
    gain, shift = (affine.weight, affine.bias) if affine else (None, None)
    arguments = x, gain, shift, weight, bias, scale, out, x.shape[1], kept.start, len(kept)
    sizes: dict[str, Any] = {
        "INPUTS": inputs,
        "OUTPUTS": outputs,
        "EPS": affine.eps if affine else 0.0,
        "ACTIVATION": activation,
        "ADD": out is onto,
    }
    if rows <= launch.tuning.few_rows:
        columns = min(max(launch.tuning.weights_per_block // span(inputs), 1), span(outputs))
        sizes |= {"INPUTS_SPAN": span(inputs), "COLUMNS": columns}
        launch(linear.project, (cdiv(outputs, columns), rows), *arguments, **sizes)
    else:
        tile = launch.tile(rows, outputs, inputs)
        grid = cdiv(outputs, tile.COLUMNS), cdiv(rows, tile.ROWS)
        launch(linear.multiply, grid, *arguments, rows, **sizes, **tile._asdict())
    return out


def split_keys(cache: Cache, keys: int, blocks_per_head: int, blocks: int) -> tuple[int, int]:
    """Split attention so that it has about so many thread `blocks`.

    Return the number of parts, and the number of tiles of `keys` in each.
    """
    slots, heads, capacity, _ = cache.keys.shape
    count = cdiv(capacity, keys)
    tiles = cdiv(count, cdiv(blocks, blocks_per_head * heads * min(slots, BUSY_SLOTS)))
    return cdiv(count, tiles), tiles


def empty_attended(launch: Launcher, cache: Cache, count: int, parts: int) -> Attended:
    """Return scratch memory for attention from `count` queries of each slot."""
    slots, heads, _, head = cache.keys.shape
    partial = launch.empty(cache.keys, slots, count, parts, heads, head, dtype=torch.float16)
    return Attended(partial, launch.empty(cache.keys, slots, count, parts, heads))


def attend(
    launch: Launcher,
    queries: Tensor,
    cache: Cache,
    relative: tuple[Tensor, Tensor] | None,
    bidirectional: int = 0,
    reach: int = 0,
) -> Attended:
    """Attend from `queries` [slots, positions, width], whose own keys are already in the cache.

    `relative` holds the biases and the table of relative positions. With a `reach`, each query sees
    only that many of the latest positions.
    """
    tuning, count, (slots, heads, _, head) = launch.tuning, queries.shape[1], cache.keys.shape
    rows, keys = min(span(count, SMALLEST_TILE), tuning.queries), tuning.keys
    if not launch.has_tensor_cores:
        rows = keys = SMALLEST_TILE
    parts, tiles = split_keys(cache, keys, cdiv(count, rows), tuning.attention_blocks)
    attended = empty_attended(launch, cache, count, parts)
    launch(
        attention.attend,
        (parts * cdiv(count, rows), heads, slots),
        *(queries, *(relative or (None, None)), *cache[:3], *attended),
        *(count, bidirectional, parts, tiles),
        **cache.sizes,
        **cache.table_sizes,
        HEAD_SPAN=span(head, SMALLEST_TILE),
        REACH=reach,
        QUERIES=rows,
        KEYS=keys,
        warps=tuning.attention_warps,
        stages=tuning.attention_stages,
    )
    return attended


def add_attended(
    launch: Launcher,
    attended: Attended,
    output: nn.Module,
    residual: Tensor,
    scale: Tensor | None = None,
) -> None:
    """Merge the parts of attention, and add their `output` projection to `residual`."""
    tuning, (slots, count, parts, heads, head) = launch.tuning, attended.partial.shape
    sizes: dict[str, Any] = {"HEADS": heads, "HEAD": head, "HEAD_SPAN": span(head)}
    sizes["PARTS_SPAN"] = span(parts)
    if slots * count <= tuning.few_rows and scale is None:
        launch(
            attention.merge_project,
            (cdiv(heads * head, tuning.merge_columns), slots * count),
            *(*attended, unwrapped(output).weight, unwrapped(output).bias, residual, parts),
            **sizes,
            HEADS_SPAN=span(heads),
            COLUMNS=tuning.merge_columns,
            warps=tuning.merge_warps,
        )
        return
    if parts == 1:
        merged = attended.partial.view(residual.shape)
    else:
        merged = launch.empty(residual, *residual.shape, dtype=torch.float16)
        launch(attention.merge, (slots * count, heads), *attended, merged, parts, **sizes, warps=1)
    project(launch, merged, None, output, residual, scale=scale)
