"""Rewrites a copy of a model into the operators and number formats that suit a target."""

import copy

import torch
from torch import nn

from streamtse.calibration.audit import quantisable_layers
from streamtse.calibration.plan import Plan
from streamtse.chunking import Chunking, Offline
from streamtse.export.lowering import gpu_operators as gpu
from streamtse.export.lowering import int8_operators as int8
from streamtse.export.lowering.fused_operators import FusedStack, KernelCache, fused_form
from streamtse.export.lowering.operators import (
    Elu,
    GroupNorm,
    InPlaceAttention,
    InPlaceWrite,
    LoweredLstm,
    OnnxLstm,
    replace_modules,
)
from streamtse.export.target import IN_PLACE_OPSET, Target
from streamtse.model.base import Model
from streamtse.model.cache.ring import CachedAttention
from streamtse.model.codecs.mimi.transformer import CacheWrite, RotaryAttention
from streamtse.model.families import steps_for
from streamtse.model.layers.stack import Attention
from streamtse.model.steps import Steps


def lower(model: Model, chunking: Chunking | Offline, target: Target, plan: Plan) -> Steps:
    """Return the model's steps, built from the modules that suit `target`. `model` is unchanged."""
    attention: type[CachedAttention]
    if target.gpu:
        # An offline segment's length varies, so its LSTM cannot be unrolled.
        lstm = OnnxLstm if isinstance(chunking, Offline) else gpu.UnrolledLstm
        model = narrowed_for_gpu(model, plan, lstm, target.weight_only)
        attention = gpu.FusedAttention if target.opset >= IN_PLACE_OPSET else gpu.ScatteredAttention
    else:
        model = _lowered_for_cpu(model, plan)
        attention = int8.Int8Attention if target.precision == "int8" else InPlaceAttention
        if any(isinstance(x, FusedStack) for x in model.children()):
            attention = KernelCache
    write = gpu.ScatteredWrite if attention is gpu.ScatteredAttention else InPlaceWrite
    replace_modules(model, CacheWrite, lambda _: write())
    replace_modules(model, nn.ELU, lambda _: Elu())
    return steps_for(model, chunking, attention)


def narrowed_for_gpu(
    model: Model, plan: Plan, lstm: type[nn.Module] = gpu.UnrolledLstm, weight_only: bool = False
) -> Model:
    """Return a copy of the model in mixed precision, with `lstm` for each LSTM layer.

    PyTorch can run it too, unless the plan has INT8 layers. With `weight_only`, the inputs of those
    are not quantised.
    """
    model = copy.deepcopy(model).requires_grad_(False)
    for name, layer in quantisable_layers(model).items():
        precision = plan.formats.get(name, "fp32")
        dtype = torch.float32 if precision == "fp32" else torch.float16
        parent = model.get_submodule(name.rpartition(".")[0])
        if isinstance(parent, Attention | RotaryAttention) and layer is parent.query_key_value:
            parent.dtype = dtype
        if isinstance(layer, nn.LSTM):
            layer = LoweredLstm(layer, lstm)
        if precision == "int8" and isinstance(layer, nn.Linear):
            peak = None if weight_only else plan.audits[name].input_peak
            model.set_submodule(name, gpu.QuantisedLinear(layer, peak))
        else:
            model.set_submodule(name, gpu.WithDtype(layer, dtype))
    replace_modules(model, nn.LayerNorm, lambda norm: gpu.WithDtype(norm, torch.float32))
    replace_modules(model, nn.GroupNorm, gpu.Float32GroupNorm)
    return model


def _lowered_for_cpu(model: Model, plan: Plan) -> Model:
    """A copy of the model with ONNX Runtime's operators and the plan's fused kernels."""
    model = copy.deepcopy(model).requires_grad_(False)
    for name, layer in quantisable_layers(model).items():
        quantised = plan.formats.get(name) == "int8" and not plan.is_fused(name)
        if isinstance(layer, nn.LSTM):
            layer = LoweredLstm(layer, OnnxLstm)
        elif quantised and isinstance(layer, nn.Linear):
            layer = int8.Int8Linear(layer.weight, layer.bias)
        model.set_submodule(name, layer)
    replace_modules(model, nn.GroupNorm, GroupNorm)
    for name in plan.fused:
        model.set_submodule(name, fused_form(name, model.get_submodule(name)))
    return model
