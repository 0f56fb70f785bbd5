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
from streamtse.model.codecs.seanet import SeanetDecoder
from streamtse.model.layers.stack import Stack

# FP16 ends at 65,504. The rest is room for audio unlike the calibration's.
MAX_FP16_PEAK = 8_192
# Scores are exponents: at this size FP16's steps already change a weight by two thirds.
MAX_FP16_SCORE = 512
MAX_FP16_ERROR = 2e-3
MAX_INT8_ERROR = 2.5e-2
# Below this many weights, a convolution in INT8 adds error and saves almost no time.
MIN_INT8_CONV_WEIGHTS = 90_000
# What these lose reaches every later layer, and they take a small part of the time.
SENSITIVE_LAYERS = r"\w+\.(input|frames)|(encoder|arlm)\.output|encoder\.wavlm\..*"
# Smaller stacks, or a smaller codec, take too little time to be worth loading Numba for.
MIN_FUSED_WEIGHTS = 1_000_000


@dataclass
class Plan:
    audits: dict[str, LayerAudit] = field(default_factory=dict)
    formats: dict[str, str] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)  # for each layer that was kept wider
    fused: list[str] = field(default_factory=list)  # modules that the CPU's kernels run

    def in_a_kernel(self, layer: str) -> bool:
        return layer.startswith(tuple(f"{name}.layers." for name in self.fused))

    def wider_layers(self) -> dict[str, str]:
        return {name: self.formats[name] for name in self.reasons}

    def text(self) -> str:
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
    if precision == "fp32":
        return Plan()
    plan = Plan(fused=[] if on_gpu else _fusable(model))
    exact = set(filter(plan.in_a_kernel, quantisable_layers(model)))
    plan.audits = audit(model, chunking, speech, on_gpu, precision == "int8", exact)
    for name, layer in quantisable_layers(model).items():
        found = plan.audits[name]
        plan.formats[name] = "fp16" if on_gpu else "int16" if name in exact else "fp32"
        if on_gpu and (fault := _fp16_fault(found)):
            plan.formats[name], plan.reasons[name] = "fp32", fault
        elif precision == "int8" and _gains_from_int8(name, layer, name in exact):
            if found.int8_error <= MAX_INT8_ERROR:
                plan.formats[name] = "int8"
            else:
                plan.reasons[name] = f"INT8 changes its output by {found.int8_error:.1%}"
    return plan


def _fusable(model: Model) -> list[str]:
    stacks = {name: x for name, x in model.named_children() if isinstance(x, Stack)}
    codecs = {name: x for name, x in model.named_modules() if isinstance(x, SeanetDecoder)}
    plain = not any(stack.config.conv_kernel for stack in stacks.values())
    groups: list[dict[str, Any]] = [stacks, codecs] if plain else [codecs]
    return [
        name
        for group in groups
        if sum(map(torch.numel, nn.ModuleList(group.values()).parameters())) >= MIN_FUSED_WEIGHTS
        for name in group
    ]


def _fp16_fault(found: LayerAudit) -> str | None:
    if found.peak > MAX_FP16_PEAK:
        return f"it reaches {found.peak:.3g}"
    if found.score_peak > MAX_FP16_SCORE:
        return f"its attention scores may reach {found.score_peak:.3g}"
    if found.fp16_error > MAX_FP16_ERROR:
        return f"FP16 changes its output by {found.fp16_error:.1%}"
    return None


def _gains_from_int8(name: str, layer: nn.Module, in_a_kernel: bool) -> bool:
    if isinstance(layer, nn.Linear):
        return not re.fullmatch(SENSITIVE_LAYERS, name)
    return in_a_kernel and sum(map(torch.numel, layer.parameters())) >= MIN_INT8_CONV_WEIGHTS
