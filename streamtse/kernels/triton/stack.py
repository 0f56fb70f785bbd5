"""Runs a `Stack` as Triton kernels: a pass over many positions, or a whole decode step."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from triton import cdiv

from streamtse.kernels.triton import attention, sequence
from streamtse.kernels.triton.common import FIELDS
from streamtse.kernels.triton.launcher import SMALLEST_TILE, Launcher, State, span
from streamtse.kernels.triton.operations import (
    Cache,
    add_attended,
    attend,
    empty_attended,
    project,
    split_keys,
    unwrapped,
)
from streamtse.model.cache.ring import Ring
from streamtse.model.layers.stack import EVERY, LAST, Stack

# The most weights of one head's query that a thread block can hold in its registers.
HEAD_WEIGHTS = 64 * 512
MOST_WARPS = 32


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


class StackKernels:
    """Plans the launches of a stack whose linear layers are FP16. It shares the stack's weights."""

    def __init__(self, stack: Stack, ring: Ring, launch: Launcher) -> None:
        self._stack, self._ring, self._launch = stack, ring, launch
        self._layers = stack.each_layer()
        self._width = stack.config.width
        self.output_width: int = unwrapped(stack.output).out_features
        self._relative = []  # each layer's biases, and its table of relative positions
        for layer, cached in zip(self._layers, ring.layers, strict=True):
            table = cached.table.mT.contiguous()
            cached.table = table.mT  # so that the card holds it once
            biases = layer.attention.content_bias, layer.attention.position_bias
            self._relative.append((torch.stack(biases), table))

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
        self._run_layers(residual, window, state, 0)
        return self._draw(self._output_layer(residual, EVERY), state, logits, may_end, first=False)

    def _output_layer(self, residual: Tensor, keep: slice) -> Tensor:
        stack = self._stack
        return project(self._launch, residual, stack.output_norm, stack.output, keep=keep)

    def _pass(self, x: Tensor, state: State, place: Place) -> Tensor:
        slots, count, _ = x.shape
        projected = project(self._launch, x, None, self._stack.input)
        residual, window = self._embed(projected, None, slots, count, place)
        self._run_layers(residual, window, state, place.bidirectional)
        return residual

    def _run_layers(
        self, residual: Tensor, window: Tensor, state: State, bidirectional: int
    ) -> None:
        for index in range(len(self._layers)):
            name, layout = f"{self._ring.name}.{index}", self._ring.layout
            cache = Cache(state[f"{name}.key"], state[f"{name}.value"], window, layout)
            if residual.shape[1] == 1:
                self._attend_step(index, residual, cache)
            else:
                self._attend(index, residual, cache, bidirectional)
            self._after_attention(index, residual, state, window)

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

    def _attend(self, index: int, residual: Tensor, cache: Cache, bidirectional: int) -> None:
        launch, layer, (slots, count, width) = self._launch, self._layers[index], residual.shape
        norm, projection = map(unwrapped, (layer.attention_norm, layer.attention.query_key_value))
        queries = launch.empty(residual, slots, count, width, dtype=torch.float16)
        tile = launch.tile(slots * count, width, width, 3)
        launch(
            attention.project_heads,
            (cdiv(width, tile.COLUMNS), cdiv(slots * count, tile.ROWS), 3),
            *(residual, norm.weight, norm.bias, projection.weight, projection.bias),
            *(queries, *cache[:3], count, slots * count),
            **cache.sizes,
            **tile._asdict(),
            EPS=norm.eps,
        )
        attended = attend(launch, queries, cache, self._relative[index], bidirectional)
        add_attended(launch, attended, layer.attention.output, residual)

    def _attend_step(self, index: int, residual: Tensor, cache: Cache) -> None:
        launch, layer, tuning = self._launch, self._layers[index], self._launch.tuning
        norm, projection = layer.attention_norm, layer.attention.query_key_value
        slots, heads, capacity, head = cache.keys.shape
        if tuning.step_projects and slots <= tuning.few_rows and head * self._width <= HEAD_WEIGHTS:
            weights = (x for layer in (norm, projection) for x in unwrapped(layer).parameters())
            inputs = [residual, *weights]
        else:
            inputs = [project(launch, residual, norm, projection), None, None, None, None]
        keys = min(tuning.step_keys, span(capacity))
        parts, tiles = split_keys(cache, keys, 1, tuning.step_blocks)
        attended = empty_attended(launch, cache, 1, parts + 1)
        launch(
            attention.attend_step,
            (parts + 2, heads, slots),
            *(*inputs, *self._relative[index], *cache[:3], *attended, tiles),
            **cache.sizes,
            **cache.table_sizes,
            HEAD_SPAN=span(head),
            WIDTH_SPAN=span(self._width),
            KEYS=keys,
            EPS=unwrapped(norm).eps,
            warps=tuning.step_warps,
            stages=1,
            early=index > 0,
        )
        add_attended(launch, attended, layer.attention.output, residual)

    def _after_attention(self, index: int, residual: Tensor, state: State, window: Tensor) -> None:
        """Add a layer's convolution module, if it has one, and its feed-forward network."""
        launch, layer, (slots, count, width) = self._launch, self._layers[index], residual.shape
        if module := layer.convolution:
            gated = project(launch, residual, module.norm, module.gated)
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
            project(launch, convolved, None, module.output, residual)
        kind = "relu" if isinstance(layer.activation, nn.ReLU) else "silu"
        norm = layer.feed_forward_norm
        expanded = project(launch, residual, norm, layer.expand, torch.float16, kind)
        project(launch, expanded, None, layer.contract, residual)

    def _draw(
        self, scores: Tensor, state: State, logits: Tensor, may_end: Tensor | None, first: bool
    ) -> Tensor:
        books, size = self.vocabulary
        classes = span(size if may_end is None else size + 1)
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
            CLASSES_SPAN=classes,
            MOST_SPAN=span(self._most),
            warps=min(cdiv(span(books) * classes, self._launch.tuning.logits_per_warp), MOST_WARPS),
        )
        return logits
