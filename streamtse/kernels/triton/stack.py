"""Runs a `Stack` as Triton kernels: a pass over many positions, or a whole decode step."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from triton import cdiv

from streamtse.kernels.triton import attention, linear, sequence
from streamtse.kernels.triton.common import FIELDS
from streamtse.kernels.triton.launcher import SMALLEST_TILE, Launcher, State, span
from streamtse.model.cache.ring import Ring
from streamtse.model.layers.stack import EVERY, LAST, Stack

# Idle slots read no keys, so attention is split as if a batch had no more than these in use.
BUSY_SLOTS = 4


class Place(NamedTuple):
    """Where a pass starts in its stream. Each tensor is [slots], and None counts as zero."""

    chunk: Tensor | None = None
    frame: Tensor | None = None  # `frame`, `length` and `offset` add up to the place in the block
    length: Tensor | None = None
    prefix_length: Tensor | None = None
    active: Tensor | None = None  # None if every slot is
    offset: int = 0
    padding: int = 0  # masked positions at the start of the first chunk
    bidirectional: int = 0  # positions at the start of the pass that all of its queries see


def unwrapped(module: Any) -> Any:
    """Return the layer inside a `WithDtype`."""
    return module.layer


class StackKernels:
    """Plans the launches of a stack whose linear layers are FP16. It shares the stack's weights."""

    def __init__(self, stack: Stack, ring: Ring, launch: Launcher) -> None:
        self._stack, self._ring, self._launch = stack, ring, launch
        self._layers = stack.each_layer()
        self._width, self._heads = stack.config.width, stack.config.heads
        self._head = self._width // self._heads
        self.output_width: int = unwrapped(stack.output).out_features
        self._tables, self._biases = [], []
        for layer, cached in zip(self._layers, ring.layers, strict=True):
            self._tables.append(cached.table.mT.contiguous())
            cached.table = self._tables[-1].mT  # so that the card holds it once
            biases = layer.attention.content_bias, layer.attention.position_bias
            self._biases.append(torch.stack(biases))
        layout = ring.layout
        self._cache_sizes = {
            "HEADS": self._heads,
            "HEAD": self._head,
            "PREFIX": layout.prefix,
            "RING": layout.blocks * layout.block,
        }
        self._table_sizes = {"DISTANCES": len(layout.distances), "ZERO": -layout.distances.start}

    def set_vocabulary(self, entries: Tensor, most: int) -> None:
        """Prepare to generate the tokens that `entries` [books, size, inputs] embeds.

        `most` is the largest top-k.
        """
        first = unwrapped(self._stack.input)
        self._embedding = entries @ first.weight.float().T + first.bias.float() / len(entries)
        self.vocabulary, self._most = entries.shape[:2], most

    def outputs(self, x: Tensor, state: State, place: Place, keep: slice = EVERY) -> Tensor:
        """Map [slots, positions, inputs] to FP32 outputs [slots, kept, outputs] at `keep`."""
        return self._output_layer(self._pass(x, state, place), keep)

    def prefill(self, x: Tensor, state: State, place: Place, logits: Tensor) -> Tensor:
        """Read [slots, positions, inputs], fill and return `logits`, and draw the first frame."""
        return self._draw(self.outputs(x, state, place, LAST), state, logits, None, first=True)

    def step(
        self, state: State, place: Place, logits: Tensor, may_end: Tensor | None = None
    ) -> Tensor:
        """Read the last frame of `tokens`, fill and return `logits`, and draw the next frame.

        The end token can be drawn only where `may_end` [slots] is set.
        """
        tokens = state["tokens"]
        residual, window = self._embed(self._embedding, tokens, len(tokens), 1, place)
        for index in range(len(self._layers)):
            self._attend_step(index, residual, state, window)
            self._after_attention(index, residual, state, window)
        return self._draw(self._output_layer(residual, EVERY), state, logits, may_end, first=False)

    def _output_layer(self, residual: Tensor, keep: slice) -> Tensor:
        kept, layer = len(range(residual.shape[1])[keep]), unwrapped(self._stack.output)
        out = self._launch.empty(residual, len(residual), kept, self.output_width)
        return self._linear(residual, self._stack.output_norm, layer, out, keep=keep)

    def _pass(self, x: Tensor, state: State, place: Place) -> Tensor:
        slots, count, _ = x.shape
        projected = self._launch.empty(x, slots, count, self._width)
        self._linear(x, None, unwrapped(self._stack.input), projected)
        residual, window = self._embed(projected, None, slots, count, place)
        for index in range(len(self._layers)):
            self._attend(index, residual, state, window, place.bidirectional)
            self._after_attention(index, residual, state, window)
        return residual

    def _embed(
        self, x: Tensor, tokens: Tensor | None, slots: int, count: int, place: Place
    ) -> tuple[Tensor, Tensor]:
        """Return the residual stream [slots, count, width], and each slot's attention window."""
        launch, layout, norm = self._launch, self._ring.layout, unwrapped(self._stack.input_norm)
        residual = launch.empty(x, slots, count, self._width)
        window = launch.empty(x, slots, FIELDS.value, dtype=torch.int32)
        launch(
            sequence.embed,
            (count, slots),
            *(x, tokens, norm.weight, norm.bias, residual, window),
            *(place.chunk, place.frame, place.length, place.prefix_length, place.active),
            place.offset,
            FRAMES=0 if tokens is None else tokens.shape[1],
            BOOKS=0 if tokens is None else x.shape[0],
            SIZE=0 if tokens is None else x.shape[1],
            WIDTH=self._width,
            WIDTH_SPAN=span(self._width),
            EPS=norm.eps,
            ACTIVATION="relu" if isinstance(self._stack.input_activation, nn.ReLU) else "none",
            PREFIX=layout.prefix,
            BLOCK=layout.block,
            BLOCKS=layout.blocks,
            PADDING=place.padding,
        )
        return residual, window

    def _linear(
        self,
        x: Tensor,
        norm: nn.Module | None,
        layer: Any,
        out: Tensor,
        activation: str = "none",
        add: bool = False,
        keep: slice = EVERY,
    ) -> Tensor:
        """Apply a norm and a linear layer to `x` [slots, positions, inputs], at `keep`."""
        (outputs, inputs), kept = layer.weight.shape, range(x.shape[1])[keep]
        rows, affine = len(x) * len(kept), norm and unwrapped(norm)
        gain, shift = (affine.weight, affine.bias) if affine else (None, None)
        arguments = x, gain, shift, layer.weight, layer.bias, out, x.shape[1], kept.start, len(kept)
        sizes = {
            "INPUTS": inputs,
            "OUTPUTS": outputs,
            "EPS": affine.eps if affine else 0.0,
            "ACTIVATION": activation,
            "ADD": add,
        }
        if rows <= self._launch.tuning.few_rows:
            columns = max(self._launch.tuning.weights_per_block // span(inputs), 1)
            sizes |= {"INPUTS_SPAN": span(inputs), "COLUMNS": min(columns, span(outputs))}
            self._launch(linear.project, (cdiv(outputs, columns), rows), *arguments, **sizes)
        else:
            tile = self._launch.tile(rows, outputs, inputs)
            grid = cdiv(outputs, tile.COLUMNS), cdiv(rows, tile.ROWS)
            self._launch(linear.multiply, grid, *arguments, rows, **sizes, **tile._asdict())
        return out

    def _caches(self, index: int, state: State) -> tuple[Tensor, Tensor]:
        name = f"{self._ring.name}.{index}"
        return state[f"{name}.key"], state[f"{name}.value"]

    def _split_keys(self, keys: int, most: int) -> tuple[int, int]:
        """Return how many parts attention has, at `most`, and the tiles of `keys` in each."""
        count = cdiv(self._ring.layout.capacity, keys)
        tiles = cdiv(count, most)
        return cdiv(count, tiles), tiles

    def _attend(
        self, index: int, residual: Tensor, state: State, window: Tensor, bidirectional: int
    ) -> None:
        launch, layer, (slots, count, width) = self._launch, self._layers[index], residual.shape
        norm, projection = map(unwrapped, (layer.attention_norm, layer.attention.query_key_value))
        queries = launch.empty(residual, slots, count, width, dtype=torch.float16)
        caches, tile = self._caches(index, state), launch.tile(slots * count, width, width, 3)
        launch(
            attention.project_heads,
            (cdiv(width, tile.COLUMNS), cdiv(slots * count, tile.ROWS), 3),
            *(residual, norm.weight, norm.bias, projection.weight, projection.bias),
            *(queries, *caches, window, count, slots * count),
            **self._cache_sizes,
            **tile._asdict(),
            EPS=norm.eps,
        )
        rows, keys = (
            min(span(count, SMALLEST_TILE), self._launch.tuning.queries),
            self._launch.tuning.keys,
        )
        if not launch.has_tensor_cores:
            rows = keys = SMALLEST_TILE
        blocks = cdiv(count, rows) * self._heads * min(slots, BUSY_SLOTS)
        parts, tiles = self._split_keys(keys, cdiv(self._launch.tuning.attention_blocks, blocks))
        partial, log_sums = self._partial_results(residual, parts)
        launch(
            attention.attend,
            (parts * cdiv(count, rows), self._heads, slots),
            *(queries, self._biases[index], self._tables[index], *caches, window),
            *(partial, log_sums, count, bidirectional, parts, tiles),
            **self._cache_sizes,
            **self._table_sizes,
            HEAD_SPAN=span(self._head, SMALLEST_TILE),
            QUERIES=rows,
            KEYS=keys,
            warps=self._launch.tuning.attention_warps,
            stages=self._launch.tuning.attention_stages,
        )
        self._add_attended(index, residual, partial, log_sums)

    def _attend_step(self, index: int, residual: Tensor, state: State, window: Tensor) -> None:
        launch, layer, slots = self._launch, self._layers[index], len(residual)
        norm, projection = map(unwrapped, (layer.attention_norm, layer.attention.query_key_value))
        inputs: tuple[Tensor | None, ...]
        if self._launch.tuning.step_projects and slots <= self._launch.tuning.few_rows:
            inputs = residual, norm.weight, norm.bias, projection.weight, projection.bias
        else:
            projected = launch.empty(residual, slots, 1, 3 * self._width)
            self._linear(residual, layer.attention_norm, projection, projected)
            inputs = projected, None, None, None, None
        keys = min(self._launch.tuning.step_keys, span(self._ring.layout.capacity))
        blocks = self._heads * min(slots, BUSY_SLOTS)
        parts, tiles = self._split_keys(keys, cdiv(self._launch.tuning.step_blocks, blocks))
        partial, log_sums = self._partial_results(residual, parts + 1)
        launch(
            attention.attend_step,
            (parts + 2, self._heads, slots),
            *(*inputs, self._biases[index], self._tables[index], *self._caches(index, state)),
            *(window, partial, log_sums, tiles),
            **self._cache_sizes,
            **self._table_sizes,
            HEAD_SPAN=span(self._head),
            WIDTH_SPAN=span(self._width),
            KEYS=keys,
            EPS=norm.eps,
            warps=self._launch.tuning.step_warps,
            stages=1,
            early=index > 0,
        )
        self._add_attended(index, residual, partial, log_sums)

    def _partial_results(self, residual: Tensor, parts: int) -> tuple[Tensor, Tensor]:
        shape = (*residual.shape[:2], parts, self._heads)
        partial = self._launch.empty(residual, *shape, self._head, dtype=torch.float16)
        return partial, self._launch.empty(residual, *shape)

    def _add_attended(
        self, index: int, residual: Tensor, partial: Tensor, log_sums: Tensor
    ) -> None:
        """Merge the parts of attention, and add their output projection to `residual`."""
        launch, output = self._launch, unwrapped(self._layers[index].attention.output)
        slots, count, parts, heads = log_sums.shape
        sizes = {
            "PARTS_SPAN": span(parts),
            "HEADS": heads,
            "HEAD": self._head,
            "HEAD_SPAN": span(self._head),
        }
        if slots * count <= self._launch.tuning.few_rows:
            launch(
                attention.merge_project,
                (cdiv(self._width, self._launch.tuning.merge_columns), slots * count),
                *(partial, log_sums, output.weight, output.bias, residual, parts),
                **sizes,
                HEADS_SPAN=span(heads),
                COLUMNS=self._launch.tuning.merge_columns,
                warps=self._launch.tuning.merge_warps,
            )
            return
        if parts == 1:
            merged = partial.view(residual.shape)
        else:
            merged = launch.empty(residual, *residual.shape, dtype=torch.float16)
            grid = slots * count, heads
            launch(attention.merge, grid, partial, log_sums, merged, parts, **sizes, warps=1)
        self._linear(merged, None, output, residual, add=True)

    def _after_attention(self, index: int, residual: Tensor, state: State, window: Tensor) -> None:
        """Add a layer's convolution module, if it has one, and its feed-forward network."""
        launch, layer, (slots, count, width) = self._launch, self._layers[index], residual.shape
        if module := layer.convolution:
            gated = launch.empty(residual, slots, count, 2 * width)
            self._linear(residual, module.norm, unwrapped(module.gated), gated)
            convolved = launch.empty(residual, slots, count, width, dtype=torch.float16)
            taps, history = unwrapped(module.depthwise), state[f"{self._ring.name}.{index}.history"]
            launch(
                sequence.depthwise,
                (cdiv(width, SMALLEST_TILE), slots),
                *(gated, taps.weight, taps.bias, history, window, convolved, count),
                WIDTH=width,
                HISTORY=module.history,
                HISTORY_SPAN=span(module.history),
                POSITIONS=min(span(count), 64),
                CHANNELS=SMALLEST_TILE,
            )
            self._linear(convolved, None, unwrapped(module.output), residual, add=True)
        shape = slots, count, self._stack.config.feed_forward
        expanded = launch.empty(residual, *shape, dtype=torch.float16)
        kind = "relu" if isinstance(layer.activation, nn.ReLU) else "silu"
        self._linear(residual, layer.feed_forward_norm, unwrapped(layer.expand), expanded, kind)
        self._linear(expanded, None, unwrapped(layer.contract), residual, add=True)

    def _draw(
        self, scores: Tensor, state: State, logits: Tensor, may_end: Tensor | None, first: bool
    ) -> Tensor:
        books, size = self.vocabulary
        self._launch(
            sequence.sample,
            (len(scores),),
            *(scores, logits, state["uniform"], state["top_k"], may_end),
            *(state["tokens"], state["frame"]),
            FIRST=first,
            FRAMES=state["tokens"].shape[1],
            BOOKS=books,
            BOOKS_SPAN=span(books),
            SIZE=size,
            CLASSES=self.output_width // books,
            CLASSES_SPAN=span(size if may_end is None else size + 1),
            MOST_SPAN=span(self._most),
            warps=self._launch.tuning.sample_warps,
        )
        return logits
