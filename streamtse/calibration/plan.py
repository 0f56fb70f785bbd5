"""Decides each layer's number format from its audit."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch import nn

from streamtse.calibration.audit import LayerAudit, audit, quantisable_layers
from streamtse.chunking import Chunking, Offline
from streamtse.model.base import Model
from streamtse.model.codecs.mimi.convolutions import Convolutions
from streamtse.model.codecs.mimi.transformer import Transformer
from streamtse.model.codecs.seanet import SeanetDecoder
from streamtse.model.layers.stack import Stack

# FP16 overflows above 65,504. This leaves headroom for audio unlike the calibration's.
MAX_FP16_PEAK = 8_192
# Softmax exponentiates the scores. At this size, one FP16 rounding step in a score already changes
# its attention weight by two thirds.
MAX_FP16_SCORE = 512
MAX_FP16_ERROR = 2e-3
MAX_INT8_ERROR = 2.5e-2
# Below this many weights, a convolution in INT8 adds error and saves almost no time.
MIN_INT8_CONV_WEIGHTS = 90_000
# These layers are never INT8: their error would reach every later layer, and they take only a small
# part of the time.
SENSITIVE_LAYERS = r"\w+\.(input|frames)|(encoder|arlm)\.output|encoder\.wavlm\..*"
# Nor are these. INT8 weights in Mimi's convolutions change its samples by 3% in each half, and the
# CPU's kernels are as quick with INT16.
SENSITIVE_AROUND_MIMI = r"(filter|hops)\..*|codec\.mimi\.\w+\.(input|output|convolutions\..*)"
# Smaller stacks, or a smaller codec, take too little time to be worth loading Numba for.
MIN_FUSED_WEIGHTS = 1_000_000


@dataclass
class Plan:
    """The number format of each layer, with the measurements and reasons behind it."""

    audits: dict[str, LayerAudit] = field(default_factory=dict)
    formats: dict[str, str] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)  # why a layer needs higher precision
    fused: list[str] = field(default_factory=list)  # modules that the CPU's kernels run

    def is_fused(self, layer: str) -> bool:
        """Return whether this layer runs inside one of the CPU's fused kernels."""
        return layer.startswith(tuple(f"{name}.layers." for name in self.fused))

    def higher_precision_layers(self) -> dict[str, str]:
        """Return the format of each layer that failed a limit, and so kept a higher precision."""
        return {name: self.formats[name] for name in self.reasons}

    def text(self) -> str:
        """Return the report: a table by stage, and then each higher-precision layer's reason."""
        rows = []
        for stage in dict.fromkeys(name.split(".")[0] for name in self.formats):
            names = [name for name in self.formats if name.startswith(f"{stage}.")]
            counts = Counter(self.formats[name] for name in names)
            layers = ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items()))
            peak = max(self.audits[name].peak for name in names)
            error = max(getattr(self.audits[n], f"{self.formats[n]}_error", 0) for n in names)
            rows.append([stage, layers, peak, error])
        headers = ["Calibration", "Layers", "Largest value", "Worst layer's error"]
        kept = (f"{name} stays {self.formats[name]}: {why}" for name, why in self.reasons.items())
        return "\n".join([tabulate(rows, headers, floatfmt=["", "", ".3g", ".1e"]), *kept])


def calibrate(
    model: Model,
    chunking: Chunking | Offline,
    precision: str,
    on_gpu: bool,
    speech: Path | None = None,
) -> Plan:
    """Choose each layer's format: `precision` where that is accurate enough, or else higher."""
    if precision == "fp32":
        return Plan()
    plan = Plan(fused=[] if on_gpu else _fusable(model))
    weight_only = set(filter(plan.is_fused, quantisable_layers(model)))
    plan.audits = audit(model, chunking, speech, on_gpu, precision == "int8", weight_only)
    for name, layer in quantisable_layers(model).items():
        found = plan.audits[name]
        plan.formats[name] = "fp16" if on_gpu else "int16" if name in weight_only else "fp32"
        if on_gpu and (fault := _fp16_fault(found)):
            plan.formats[name], plan.reasons[name] = "fp32", fault
        elif precision == "int8" and _gains_from_int8(name, layer, name in weight_only):
            if found.int8_error <= MAX_INT8_ERROR:
                plan.formats[name] = "int8"
            else:
                plan.reasons[name] = f"INT8 changes its output by {found.int8_error:.1%}"
    return plan


def _fusable(model: Model) -> list[str]:
    """Return the names of the stacks and decoders that should run as the CPU's fused kernels."""
    stacks = {name: x for name, x in model.named_modules() if isinstance(x, Stack)}
    kinds = SeanetDecoder, Convolutions, Transformer
    codecs = {name: x for name, x in model.named_modules() if isinstance(x, kinds)}
    # All stacks share one format of KV cache, so none is fused unless each can be.
    plain = not any(stack.config.conv_kernel or "." in name for name, stack in stacks.items())
    groups: list[dict[str, Any]] = [stacks, codecs] if plain else [codecs]
    return [
        name
        for group in groups
        if sum(map(torch.numel, nn.ModuleList(group.values()).parameters())) >= MIN_FUSED_WEIGHTS
        for name in group
    ]


def _fp16_fault(found: LayerAudit) -> str | None:
    """Return why a layer cannot run in FP16, or None if it can."""
    if found.peak > MAX_FP16_PEAK:
        return f"it reaches {found.peak:.3g}"
    if found.score_peak > MAX_FP16_SCORE:
        return f"its attention scores may reach {found.score_peak:.3g}"
    if found.fp16_error > MAX_FP16_ERROR:
        return f"FP16 changes its output by {found.fp16_error:.1%}"
    return None


def _gains_from_int8(name: str, layer: nn.Module, is_fused: bool) -> bool:
    if re.fullmatch(SENSITIVE_AROUND_MIMI, name):
        return False
    if isinstance(layer, nn.Linear):
        return not re.fullmatch(SENSITIVE_LAYERS, name)
    return is_fused and sum(map(torch.numel, layer.parameters())) >= MIN_INT8_CONV_WEIGHTS
