"""The least time that each stage could take here, from its bytes and its multiply-adds."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from streamtse.bench.timing import OFFLINE_MS, observe_one_chunk
from streamtse.bench.torch_backend import TorchBackend
from streamtse.calibration.audit import quantisable_layers
from streamtse.model.cache.ring import CachedAttention
from streamtse.model.families import steps_for
from streamtse.runtime.backends.base import Workspace
from streamtse.runtime.manifest import Manifest

TRIALS = 7
SIDE = 1_024  # of the square matrices whose product gives the arithmetic's ceiling
MOST_PROBED_BYTES = 2**30


@dataclass(frozen=True)
class Roofline:
    gigabytes_per_second: float
    gigamacs_per_second: float
    rtf: float
    megabytes: dict[str, float]  # these three are for each stage, in one chunk
    gigamacs: dict[str, float]
    ms: dict[str, float]


def stage_roofline(model: Any, manifest: Manifest) -> Roofline:
    """A run of a graph must read its weights, keys, values and position tables once."""
    runs, width = _count_runs(model, manifest), 1 if manifest.precision == "int8" else 4
    largest = {graph: cells for graph, cells, _ in sorted(runs)}
    bandwidth, rate = _bandwidth(sum(largest.values()) * width), _arithmetic(width == 1)
    totals: list[dict[str, float]] = [
        dict.fromkeys((run[0] for run in runs), 0.0) for _ in range(3)
    ]
    for graph, cells, macs in runs:
        seconds = max(cells * width / bandwidth, macs / rate)
        for total, x in zip(totals, (cells * width / 1e6, macs / 1e9, 1e3 * seconds), strict=True):
            total[graph] += x
    rtf = sum(totals[2].values()) / (manifest.chunk_ms or OFFLINE_MS)
    return Roofline(bandwidth / 1e9, rate / 1e9, rtf, *totals)


def _count_runs(model: Any, manifest: Manifest) -> list[tuple[str, int, int]]:
    """Each run of a graph, with the numbers that it reads and its multiply-adds."""
    steps, counts, runs = steps_for(model, manifest.cut), Counter[str](), []

    def count_layer(layer: nn.Module, inputs: Any, output: Any) -> None:
        weights = sum(x.numel() for x in layer.parameters() if x.ndim > 1)
        x = inputs[0] if isinstance(layer, nn.Linear | nn.LSTM | nn.ConvTranspose1d) else output
        channels = x.shape[-1 if isinstance(layer, nn.Linear | nn.LSTM) else 1]
        counts.update(cells=weights, macs=weights * x.numel() // channels)

    def count_attention(_: nn.Module, inputs: Any, output: Tensor) -> None:
        view, width = inputs[2], output.shape[1] * output.shape[3]
        seen = torch.ones_like(view.distance).bool() if view.mask is None else view.mask == 0
        counts.update(cells=3 * width * int(seen.any(2).sum()), macs=3 * width * int(seen.sum()))

    def observe(graph: str, workspace: Workspace, run: Callable[[], None]) -> None:
        counts.clear()
        run()
        runs.append((graph, counts["cells"], counts["macs"]))

    backend = TorchBackend(steps)
    hooks = [x.register_forward_hook(count_layer) for x in quantisable_layers(model).values()]
    attention = (x for x in steps.modules() if isinstance(x, CachedAttention))
    hooks += [x.register_forward_hook(count_attention) for x in attention]
    try:
        observe_one_chunk(backend, observe)
    finally:
        for hook in hooks:
            hook.remove()
    return runs


def _best_seconds(job: Callable[[], Any]) -> float:
    def once() -> float:
        began = time.perf_counter()
        job()
        return time.perf_counter() - began

    return min(once() for _ in range(TRIALS))


def _bandwidth(size: int) -> float:
    """Over as much memory as a chunk touches, since a small model stays in the CPU's caches."""
    memory = torch.ones(min(size, MOST_PROBED_BYTES) // 4 + 1)
    return memory.nbytes / min(_best_seconds(memory.sum), _best_seconds(lambda: memory @ memory))


def _arithmetic(in_bytes: bool) -> float:
    floats, whole = torch.ones(SIDE, SIDE), torch.ones(SIDE, SIDE, dtype=torch.int8)
    jobs = [partial(torch.mm, floats, floats)] + [partial(torch._int_mm, whole, whole)] * in_bytes
    return SIDE**3 / min(map(_best_seconds, jobs))
