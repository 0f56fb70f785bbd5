"""Runs the fused kernel in place of a run of `selm_step` graphs, on one slot's buffers."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from streamtse.runtime.backends.base import Array
from streamtse.runtime.fused import TILE
from streamtse.runtime.fused.kernel import OPEN, Draw, Place, Weights, decode
from streamtse.runtime.manifest import FUSED_WEIGHTS

CACHE_PARTS = ("key", "key_scale", "key_offset", "value")


class FusedSteps:
    def __init__(self, folder: Path, layout: Mapping[str, int], threads: int) -> None:
        with np.load(folder / FUSED_WEIGHTS, allow_pickle=False) as file:
            self._weights = Weights(**file)
        self._layout = layout
        self._helpers = min(threads, self._weights.output.shape[1]) - 1
        self._pool = ThreadPoolExecutor(max(self._helpers, 1), "streamtse-step")
        # Compile now, or load from Numba's cache, and not in a stream's first chunk.
        tokens, floats = np.zeros((0, 2), np.int64), np.zeros((0, 2), np.float32)
        nothing = Draw(0, 0, 1, 0, floats, tokens, floats)
        self._decode(Place(*[0] * len(Place._fields)), nothing, np.zeros(0, np.uint8), tokens, 0)

    def __call__(self, memory: Array, buffers: Mapping[str, Array], slot: int, steps: int) -> None:
        """`buffers` are views of `memory`."""

        def number(name: str) -> int:
            return int(buffers[name][slot]) if name in buffers else 0

        layout, frame, rows = self._layout, number("frame"), buffers["selm.0.value"].shape[2]
        if "length" in buffers:  # LauraTSE's cache is one block, filled from the front
            place = Place(0, 0, rows, 1, 0, number("length"), 0)
            buffers["length"][slot] += steps
        else:
            place = Place(
                layout["prefix"], number("prefix_length"), layout["block"], layout["blocks"],
                number("position"), layout["prompt"] + frame, layout["padding"],
            )  # fmt: skip
        arrays = buffers["uniform"][slot], buffers["tokens"][slot], buffers["logits"][slot, 0]
        draw = Draw(frame, steps, max(number("top_k"), 1), number("may_end"), *arrays)
        starts = [
            [buffers[f"selm.{layer}.{part}"][slot].ctypes.data for part in CACHE_PARTS]
            for layer in range(len(self._weights.output))
        ]
        self._decode(place, draw, memory, np.array(starts, np.int64) - memory.ctypes.data, rows)
        buffers["frame"][slot] += steps

    def _decode(self, place: Place, draw: Draw, memory: Array, starts: Array, rows: int) -> None:
        weights, threads = self._weights, 1 + (self._helpers if draw.steps else 0)
        (tasks, _, share), width = weights.logits_affine.shape, weights.norms.shape[2]
        longest = max(3 * width, tasks * share, weights.expand_affine.shape[3], rows + TILE)
        shared = np.empty((tasks + 3, longest), np.float32)
        counters, distances = np.zeros(OPEN + 1, np.int64), np.empty(rows + 1, np.int32)
        arguments: Any = weights, place, draw, memory, starts, counters, shared, distances
        own, *others = np.empty((threads, 4, longest), np.float32)
        with suppress(RuntimeError):  # once Python is exiting, this thread does it all
            for scratch in others:
                self._pool.submit(partial(decode, *arguments), scratch)
        decode(*arguments, own)
