"""The roofline: the best time for each stage, given the CPU's bandwidth and arithmetic rate."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from streamtse.bench.timing import OFFLINE_MS, observe_one_chunk
from streamtse.calibration.audit import quantisable_layers
from streamtse.model.cache.layout import AttentionMask
from streamtse.model.cache.ring import CachedAttention
from streamtse.model.families import steps_for
from streamtse.runtime.backends.base import Workspace
from streamtse.runtime.backends.pytorch.backend import TorchBackend
from streamtse.runtime.manifest import Manifest

TRIALS = 7
MATRIX_SIZE = 1_024  # The peak arithmetic rate is measured on square matrices of this size.
MAX_PROBED_BYTES = 2**30


@dataclass(frozen=True)
class Roofline:
    """This CPU's peak rates, and the best times that they allow for one chunk.

    `megabytes` (read), `gigamacs` (billions of multiply-adds) and `ms` are keyed by stage.
    """

    gigabytes_per_second: float
    gigamacs_per_second: float
    rtf: float
    megabytes: dict[str, float]
    gigamacs: dict[str, float]
    ms: dict[str, float]


class _GraphRun(NamedTuple):
    graph: str
    values_read: int  # weights, keys, values and position table entries
    macs: int


def stage_roofline(model: Any, manifest: Manifest) -> Roofline:
    """Compute a lower bound on each stage's time for one chunk on this CPU.

    Each run of a graph must read its weights, KV cache and position tables once, and must do its
    multiply-adds. Its bound is whichever of the two takes longer.
    """
    runs, int8 = _count_runs(model, manifest), manifest.precision == "int8"
    value_bytes = 1 if int8 else 4
    largest_reads = {run.graph: run.values_read for run in sorted(runs)}
    bandwidth = _measure_bandwidth(sum(largest_reads.values()) * value_bytes)
    mac_rate = _measure_mac_rate(int8)
    megabytes = {run.graph: 0.0 for run in runs}
    gigamacs, ms = megabytes.copy(), megabytes.copy()
    for graph, values_read, macs in runs:
        megabytes[graph] += values_read * value_bytes / 1e6
        gigamacs[graph] += macs / 1e9
        ms[graph] += 1e3 * max(values_read * value_bytes / bandwidth, macs / mac_rate)
    rtf = sum(ms.values()) / (manifest.chunk_ms or OFFLINE_MS)
    return Roofline(bandwidth / 1e9, mac_rate / 1e9, rtf, megabytes, gigamacs, ms)


def _count_runs(model: Any, manifest: Manifest) -> list[_GraphRun]:
    """Run one chunk in PyTorch, and count what each run of a graph reads and multiplies."""
    steps, counts, runs = steps_for(model, manifest.cut), Counter[str](), []

    def count_layer(layer: nn.Module, inputs: Any, output: Any) -> None:
        weights = sum(x.numel() for x in layer.parameters() if x.ndim > 1)
        x = inputs[0] if isinstance(layer, nn.Linear | nn.LSTM | nn.ConvTranspose1d) else output
        channels = x.shape[-1 if isinstance(layer, nn.Linear | nn.LSTM) else 1]
        counts.update(values_read=weights, macs=weights * x.numel() // channels)

    def count_attention(_: nn.Module, inputs: Any, output: Tensor) -> None:
        mask: AttentionMask = inputs[2]
        width = output.shape[1] * output.shape[3]
        visible = (torch.zeros_like(mask.distance) if mask.additive is None else mask.additive) == 0
        # A visible position has three vectors: a key, a value and a position table entry.
        counts.update(
            values_read=3 * width * int(visible.any(2).sum()), macs=3 * width * int(visible.sum())
        )

    def observe(graph: str, workspace: Workspace, run: Callable[[], None]) -> None:
        counts.clear()
        run()
        runs.append(_GraphRun(graph, counts["values_read"], counts["macs"]))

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


def _measure_bandwidth(size: int) -> float:
    """Return the bytes per second at which a buffer of `size` bytes can be read.

    The size matters, because a small model stays in the CPU's caches.
    """
    memory = torch.ones(min(size, MAX_PROBED_BYTES) // 4 + 1)
    return memory.nbytes / min(_best_seconds(memory.sum), _best_seconds(lambda: memory @ memory))


def _measure_mac_rate(int8: bool) -> float:
    """Return the multiply-adds per second of PyTorch's fastest matrix product."""
    floats = torch.ones(MATRIX_SIZE, MATRIX_SIZE)
    jobs = [partial(torch.mm, floats, floats)]
    if int8:
        integers = floats.to(torch.int8)
        jobs.append(partial(torch._int_mm, integers, integers))
    return MATRIX_SIZE**3 / min(map(_best_seconds, jobs))
