"""Calls the kernels with a bundle's weights and a workspace's buffers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from streamtse.chunking import CODEC_HOP
from streamtse.kernels.cpu import TILE, record_parts, seanet, tiles_for
from streamtse.kernels.cpu.attention import AttentionWindow
from streamtse.kernels.cpu.decode import Draws, Vocabulary, run_stack
from streamtse.kernels.cpu.stack import Shape, scratch_sizes
from streamtse.kernels.cpu.thread_pool import Team, aligned
from streamtse.runtime.backends.base import Array
from streamtse.runtime.manifest import FUSED_WEIGHTS, Fused

Buffers = Mapping[str, Array]
_INTEGERS, _FLOATS = np.zeros(0, np.int64), np.zeros((0, 0, 0), np.float32)
NO_DRAWS = Draws(*[_INTEGERS] * 3, _FLOATS, _FLOATS.astype(np.int64), _FLOATS)  # type: ignore[call-arg]
NO_ROWS, NO_WORDS = np.zeros((0, 0), np.float32), Vocabulary(0, 0, 0, 0, 0)


class Kernels:
    """A graph's pieces name `layers`, `cache` and `seanet`. `decode` stands in for steps."""

    def __init__(self, folder: Path, fused: Fused, threads: int) -> None:
        self.memory = aligned((folder / FUSED_WEIGHTS).stat().st_size)
        with (folder / FUSED_WEIGHTS).open("rb") as file:
            file.readinto(self.memory.data)
        self._team, self._stacks = Team(threads), fused.stacks
        self._shapes = {stack: Shape(**x["shape"]) for stack, x in fused.stacks.items()}
        self._parts = {stack: np.array(x["parts"], np.int64) for stack, x in fused.stacks.items()}
        self._convolutions = [seanet.Convolution(**x) for x in fused.convolutions]
        self._codec = np.array(self._convolutions, np.int64), np.array(fused.lstm, np.int64)
        # Compile now, or load from Numba's cache, and not in a stream's first chunk.
        if fused.stacks:
            none = np.zeros((0, 0), np.int64)
            self._run_stack(next(iter(fused.stacks)), none, none, 0, steps=0)
        if fused.convolutions:
            self.seanet({}, np.zeros((1, 1, self._convolutions[0].channels), np.float32))

    def layers(self, buffers: Buffers, x: Array, sight: Array, stack: str, cached: int) -> Array:
        """`sight` ends with how many places to keep."""
        if cached:
            return self._pass(stack, x, sight, *self._caches(stack, buffers))
        cache = self._empty_cache(stack, 1, x.shape[1])  # which each layer writes over
        addresses = np.full((1, self._shapes[stack].layers), cache.ctypes.data, np.int64)
        return self._pass(stack, x, sight, addresses, cache.shape[3])

    def cache(self, buffers: Buffers, x: Array, sight: Array, stack: str) -> Array:
        """What these places leave in each layer's cache."""
        cache = self._empty_cache(stack, self._shapes[stack].layers, x.shape[1])
        addresses = np.array([[layer.ctypes.data for layer in cache[0]]], np.int64)
        self._pass(stack, x, sight, addresses, cache.shape[3])
        return cache

    def decode(self, buffers: Buffers, sights: Array, stack: str, logits: str, steps: int) -> None:
        """For every slot of the buffers at once, so that the weights are read once."""
        frame = buffers["frame"]
        may_end = buffers["may_end"] if "may_end" in buffers else np.zeros_like(frame)
        arrays = buffers["uniform"], buffers["tokens"], buffers[logits][:, 0]
        draws = Draws(frame, buffers["top_k"], may_end, *arrays)
        words = Vocabulary(**self._stacks[stack]["vocabulary"])
        self._run_stack(
            stack, sights, *self._caches(stack, buffers), words=words, draws=draws, steps=steps
        )
        frame += steps

    def seanet(self, buffers: Buffers, latents: Array) -> Array:
        size, own = seanet.scratch_sizes(self._convolutions, latents.shape[1])
        samples = np.empty((1, latents.shape[1] * CODEC_HOP), np.float32)
        arguments = self.memory, *self._codec, size, latents[0], samples[0]
        self._team.run(seanet.run_seanet, 5 * size, own, *arguments)
        return samples

    def _empty_cache(self, stack: str, layers: int, places: int) -> Array:
        shape = self._shapes[stack]
        record = record_parts(shape.width // shape.heads)[1]
        sizes = (1, layers, shape.heads, tiles_for(places), record)
        return aligned(int(np.prod(sizes))).reshape(sizes)

    def _caches(self, stack: str, buffers: Buffers) -> tuple[Array, int]:
        caches = [
            buffers[f"{stack}.{layer}.records"] for layer in range(self._shapes[stack].layers)
        ]
        slots = np.arange(len(caches[0]), dtype=np.int64)[:, None] * caches[0][0].nbytes
        return slots + [x.ctypes.data for x in caches], caches[0].shape[2]

    def _pass(self, stack: str, x: Array, sight: Array, caches: Array, cache_tiles: int) -> Array:
        out = np.empty((1, sight[0, -1], x.shape[2]), np.float32)
        self._run_stack(stack, sight, caches, cache_tiles, x[0], out[0])
        return out

    def _run_stack(
        self,
        stack: str,
        sights: Array,
        caches: Array,
        cache_tiles: int,
        x: Array = NO_ROWS,
        out: Array = NO_ROWS,
        words: Any = NO_WORDS,
        draws: Any = NO_DRAWS,
        steps: int = 1,
    ) -> None:
        shape, sights = self._shapes[stack], sights[:, : len(AttentionWindow._fields)].copy()
        # Distances run both ways from a query, and so span twice the cache at most.
        sizes = scratch_sizes(shape, len(sights) * max(len(x), 1), 2 * cache_tiles * TILE)
        self._team.run(
            run_stack,
            *sizes,
            self.memory,
            shape,
            self._parts[stack],
            sights,
            caches,
            cache_tiles,
            x,
            out,
            words,
            draws,
            steps,
        )
