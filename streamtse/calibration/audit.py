"""Runs speech through a model, and measures each layer's range and its quantisation error."""

import copy
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from streamtse.calibration.clips import EXTREME_ROWS, calibration_audio
from streamtse.calibration.int8 import SMALLEST_SCALE, STORED_LIMIT, SYMMETRIC_LIMIT, quantise
from streamtse.chunking import MEL_HOP, SAMPLE_RATE, Chunking, Offline, frames_covering
from streamtse.model.base import Model
from streamtse.model.layers.stack import Attention

CLIP_MS = 2_400
# Errors are measured on this many calls of a layer. A stack runs twice, on the reference and on the
# mixture, and the codec's later calls add little.
MEASURED_CALLS = 2


@dataclass
class LayerAudit:
    """One layer's largest absolute values, and its relative output error in FP16 and INT8."""

    input_peak: float = 0.0
    peak: float = 0.0  # of its input, weights and output
    score_peak: float = 0.0  # a bound on the attention scores that its output leads to
    fp16_error: float = 0.0
    int8_error: float = 0.0
    calls: int = 0


def quantisable_layers(model: Model) -> dict[str, nn.Module]:
    """Return by name the exported layers that have weight matrices, and so can be quantised.

    Features, norms and the residual stream are always FP32.
    """
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.ConvTranspose1d | nn.LSTM)
        and not name.removeprefix("filter.").startswith(("voice_vector", "codec.encoder"))
        and not name.endswith(".position")  # it only makes a constant table
    }


@torch.no_grad()
def audit(
    model: Model,
    chunking: Chunking | Offline,
    speech: Path | None,
    on_gpu: bool,
    int8: bool,
    weight_only: Collection[str] = (),
) -> dict[str, LayerAudit]:
    """Run the model on calibration audio, and return each quantisable layer's measurements.

    FP16 errors are measured if `on_gpu`, and INT8 errors if `int8`. For the layers named in
    `weight_only`, the INT8 error comes from quantising the weights and not the activations.
    """
    if isinstance(chunking, Offline):
        chunking = Chunking(CLIP_MS // 2, CLIP_MS / 1000)
    samples = max(CLIP_MS // chunking.chunk_ms, 2) * chunking.samples
    reference = frames_covering(round(model.config.reference_seconds * SAMPLE_RATE)) * MEL_HOP
    mixtures, references = map(torch.from_numpy, calibration_audio(speech, samples, reference))
    draw = partial(torch.randint, generator=torch.Generator().manual_seed(0))

    layers = quantisable_layers(model)
    audits = {name: LayerAudit() for name in layers}
    hooks = []
    for name, layer in layers.items():
        measure = partial(_measure, audits[name], on_gpu, int8, name in weight_only)
        hooks.append(layer.register_forward_hook(measure))
        attention = model.get_submodule(name.rpartition(".")[0])
        if isinstance(attention, Attention) and layer is attention.query_key_value:
            hooks.append(
                layer.register_forward_hook(partial(_bound_scores, audits[name], attention))
            )
    try:
        model.calibration_forward(mixtures, references, chunking, draw)
    finally:
        for hook in hooks:
            hook.remove()
    return audits


def _measure(
    found: LayerAudit,
    on_gpu: bool,
    int8: bool,
    weight_only: bool,
    layer: nn.Module,
    inputs: Any,
    output: Any,
) -> None:
    """Update a layer's audit from one of its calls. This is a forward hook."""
    x, y = inputs[0], _first(output)
    found.input_peak = max(found.input_peak, _peak(x))
    found.peak = max(found.peak, found.input_peak, _peak(y))
    found.calls += 1
    if found.calls > MEASURED_CALLS:
        return
    found.peak = max(found.peak, *map(_peak, layer.parameters()))
    # Silence and full-scale noise count towards the ranges, but not towards the errors.
    x, y = x[:-EXTREME_ROWS], y[:-EXTREME_ROWS]
    if on_gpu:
        rounded = _as_fp16(_run_rounded(layer, _as_fp16, _as_fp16(x)))
        found.fp16_error = max(found.fp16_error, _error(rounded, y))
    if int8:
        # TensorRT's activation scales are fixed and symmetric. On the CPU they are dynamic, and
        # cover each input from its minimum to its maximum.
        span = (
            2 * found.input_peak if on_gpu else float(x.max().clamp(min=0) - x.min().clamp(max=0))
        )
        step = span / (2 * SYMMETRIC_LIMIT) + SMALLEST_SCALE
        weights = partial(
            _as_int8, layer, SYMMETRIC_LIMIT if on_gpu or weight_only else STORED_LIMIT
        )
        rounded = _run_rounded(layer, weights, x if weight_only else (x / step).round() * step)
        found.int8_error = max(found.int8_error, _error(rounded, y))


def _bound_scores(found: LayerAudit, attention: Attention, *call: Any) -> None:
    """Record an upper bound on the attention scores, from the norms of the queries and keys."""
    heads = call[2].unflatten(2, (3, attention.heads, -1))
    query, key, _ = heads.norm(dim=4).amax((0, 1))
    query = query + attention.content_bias.norm(dim=1) + attention.position_bias.norm(dim=1)
    table = attention.position_table(range(64)).norm(dim=1).amax(1)
    bound = query * (key / math.sqrt(attention.head_width) + table)
    found.score_peak = max(found.score_peak, _peak(bound))


def _run_rounded(layer: nn.Module, round_weights: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Run a copy of the layer that has rounded weights and no hooks."""
    rounded_layer = copy.deepcopy(layer, {id(layer._forward_hooks): {}})
    for weight in rounded_layer.parameters():
        weight.copy_(round_weights(weight))
    return _first(rounded_layer(x))


def _as_fp16(x: Tensor) -> Tensor:
    return x.half().float()


def _as_int8(layer: nn.Module, limit: int, weight: Tensor) -> Tensor:
    """Quantise a weight with one scale for each output, and dequantise it. Biases are kept."""
    if weight.ndim == 1:
        return weight
    output_axis = 1 if isinstance(layer, nn.ConvTranspose1d) else 0
    outputs_first = weight.transpose(0, output_axis)
    matrix, scale = quantise(outputs_first.flatten(1), 1, limit)
    rounded = (matrix * scale).view(outputs_first.shape)
    return rounded.transpose(0, output_axis)


def _first(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def _peak(x: Tensor) -> float:
    return float(x.abs().max().nan_to_num(math.inf))


def _error(found: Tensor, expected: Tensor) -> float:
    error = (found - expected).norm() / expected.norm().clamp(min=1e-30)
    return float(error.nan_to_num(math.inf))
