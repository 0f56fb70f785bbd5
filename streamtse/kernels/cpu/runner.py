"""Calls the CPU's fused kernels with a bundle's weights and a workspace's buffers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from streamtse.chunking import CODEC_HOP
from streamtse.kernels.cpu import TILE, record_parts, seanet, tiles_for
from streamtse.kernels.cpu.attention import AttentionWindow
from streamtse.kernels.cpu.decode import SamplingState, Vocabulary, run_stack
from streamtse.kernels.cpu.mimi_convolutions import convolve
from streamtse.kernels.cpu.mimi_transformer import transform
from streamtse.kernels.cpu.stack import Shape, scratch_sizes
from streamtse.kernels.cpu.thread_pool import KernelThreadPool, aligned
from streamtse.runtime.backends.base import Array
from streamtse.runtime.manifest import FUSED_WEIGHTS, Fused

Buffers = Mapping[str, Array]
# Empty stand-ins for unused arguments. They have the real types, so that Numba compiles only once.
_INTEGERS, _FLOATS = np.zeros(0, np.int64), np.zeros((0, 0, 0), np.float32)
NO_SAMPLING = SamplingState(*[_INTEGERS] * 3, _FLOATS, _FLOATS.astype(np.int64), _FLOATS)  # type: ignore[call-arg]
NO_ROWS, NO_VOCABULARY = np.zeros((0, 0), np.float32), Vocabulary(0, 0, 0, 0, 0)


class Kernels:
    """A bundle's fused kernels, compiled and ready to call.

    The manifest names the public methods in its kernel calls. A `window` is [slots, 9]: the fields
    of an `AttentionWindow`, and then how many of the last positions to return.
    """

    def __init__(self, folder: Path, fused: Fused, threads: int) -> None:
        self.memory = aligned((folder / FUSED_WEIGHTS).stat().st_size)
        with (folder / FUSED_WEIGHTS).open("rb") as file:
            file.readinto(self.memory.data)
        self._pool, self._stacks = KernelThreadPool(threads), fused.stacks
        self._shapes = {stack: Shape(**x["shape"]) for stack, x in fused.stacks.items()}
        self._parts = {stack: np.array(x["parts"], np.int64) for stack, x in fused.stacks.items()}
        self._convolutions = [seanet.Convolution(**x) for x in fused.convolutions]
        self._codec = np.array(self._convolutions, np.int64), np.array(fused.lstm, np.int64)
        self._mimi = {part: np.array(rows, np.int64) for part, rows in fused.mimi.items()}
        # Compile now, or load from Numba's cache, so that a stream's first chunk does not wait.
        if fused.stacks:
            none = np.zeros((0, 0), np.int64)
            self._run_stack(next(iter(fused.stacks)), none, none, 0, steps=0)
        if fused.convolutions:
            self.seanet({}, np.zeros((1, 1, self._convolutions[0].channels), np.float32))
        if fused.mimi:
            none, empty = np.zeros((0, 0), np.int64), np.zeros(0, np.float32)
            convolve(self._pool, self.memory, none, empty, NO_ROWS)
            caches = empty.reshape(0, 1, 0, 0, 0)
            transform(self._pool, self.memory, none, caches, NO_ROWS, NO_ROWS, NO_ROWS, 0)

    def layers(self, buffers: Buffers, x: Array, window: Array, stack: str, cached: int) -> Array:
        """Run a stack's layers on `x` [1, positions, width], and return [1, kept, width].

        If `cached`, they use and update the KV caches in `buffers`. Otherwise they use a temporary
        one.
        """
        if cached:
            return self._pass(stack, x, window, *self._caches(stack, buffers))
        cache = self._empty_cache(stack, 1, x.shape[1])  # all layers share it, in turn
        addresses = np.full((1, self._shapes[stack].layers), cache.ctypes.data, np.int64)
        return self._pass(stack, x, window, addresses, cache.shape[3])

    def cache(self, buffers: Buffers, x: Array, window: Array, stack: str) -> Array:
        """Run a stack on `x` [1, positions, width], and return the KV caches that it fills.

        They are [1, layers, heads, tiles, record bytes].
        """
        cache = self._empty_cache(stack, self._shapes[stack].layers, x.shape[1])
        addresses = np.array([[layer.ctypes.data for layer in cache[0]]], np.int64)
        self._pass(stack, x, window, addresses, cache.shape[3])
        return cache

    def decode(self, buffers: Buffers, windows: Array, stack: str, logits: str, steps: int) -> None:
        """Generate `steps` frames into the buffer "tokens", and advance the buffer "frame".

        All slots go through each step together, so that a step reads the weights only once. The
        last step's logits go to the buffer that `logits` names.
        """
        frame = buffers["frame"]
        may_end = buffers["may_end"] if "may_end" in buffers else np.zeros_like(frame)
        arrays = buffers["uniform"], buffers["tokens"], buffers[logits][:, 0]
        sampling = SamplingState(frame, buffers["top_k"], may_end, *arrays)
        vocabulary = Vocabulary(**self._stacks[stack]["vocabulary"])
        self._run_stack(
            stack,
            windows,
            *self._caches(stack, buffers),
            vocabulary=vocabulary,
            sampling=sampling,
            steps=steps,
        )
        frame += steps

    def seanet(self, buffers: Buffers, latents: Array) -> Array:
        """Decode latents [1, frames, dimension] to audio [1, samples]."""
        size, private = seanet.scratch_sizes(self._convolutions, latents.shape[1])
        samples = np.empty((1, latents.shape[1] * CODEC_HOP), np.float32)
        arguments = self.memory, *self._codec, size, latents[0], samples[0]
        self._pool.run(seanet.run_seanet, 5 * size, private, *arguments)
        return samples

    def mimi_convolutions(self, buffers: Buffers, x: Array, part: str) -> Array:
        """Run one of Mimi's chains of convolutions on `x` [1, time, channels]."""
        return convolve(self._pool, self.memory, self._mimi[part], buffers[part][0], x[0])[None]

    def mimi_transformer(
        self, buffers: Buffers, x: Array, rotation: Array, mask: Array, start: Array, part: str
    ) -> Array:
        """Run one of Mimi's transformers on `x` [1, positions, width]."""
        inputs = buffers[part][0], x[0], rotation[0], mask[0, 0], int(start[0])
        return transform(self._pool, self.memory, self._mimi[part], *inputs)[None]

    def _empty_cache(self, stack: str, layers: int, positions: int) -> Array:
        shape = self._shapes[stack]
        record = record_parts(shape.width // shape.heads)[1]
        sizes = (1, layers, shape.heads, tiles_for(positions), record)
        return aligned(int(np.prod(sizes))).reshape(sizes)

    def _caches(self, stack: str, buffers: Buffers) -> tuple[Array, int]:
        """Return the addresses [slots, layers] of a stack's KV caches, and their size in tiles."""
        caches = [
            buffers[f"{stack}.{layer}.records"] for layer in range(self._shapes[stack].layers)
        ]
        slots = np.arange(len(caches[0]), dtype=np.int64)[:, None] * caches[0][0].nbytes
        return slots + [x.ctypes.data for x in caches], caches[0].shape[2]

    def _pass(self, stack: str, x: Array, window: Array, caches: Array, cache_tiles: int) -> Array:
        out = np.empty((1, window[0, -1], x.shape[2]), np.float32)
        self._run_stack(stack, window, caches, cache_tiles, x[0], out[0])
        return out

    def _run_stack(
        self,
        stack: str,
        windows: Array,
        caches: Array,
        cache_tiles: int,
        x: Array = NO_ROWS,
        out: Array = NO_ROWS,
        vocabulary: Any = NO_VOCABULARY,
        sampling: Any = NO_SAMPLING,
        steps: int = 1,
    ) -> None:
        shape, windows = self._shapes[stack], windows[:, : len(AttentionWindow._fields)].copy()
        # Distances run both ways from a query, and so span twice the cache at most.
        sizes = scratch_sizes(shape, len(windows) * max(len(x), 1), 2 * cache_tiles * TILE)
        self._pool.run(
            run_stack,
            *sizes,
            self.memory,
            shape,
            self._parts[stack],
            windows,
            caches,
            cache_tiles,
            x,
            out,
            vocabulary,
            sampling,
            steps,
        )
