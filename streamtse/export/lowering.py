"""Rewrites a copy of the one model into the operators that suit a target."""

import copy

from torch import nn

from streamtse.chunking import Chunking
from streamtse.export import int8_operators as int8
from streamtse.export.operators import (
    Elu,
    FusedLstm,
    InPlaceAttention,
    LoweredRecurrent,
    TimeNorm,
    swap,
)
from streamtse.model.codecs import SeanetCodec
from streamtse.model.seanet import Recurrent
from streamtse.model.startse import StarTSE
from streamtse.model.steps import Steps

# Below this many weights, a convolution in INT8 adds error and saves almost no time.
MIN_INT8_CONV_WEIGHTS = 90_000


def lower(model: StarTSE, chunking: Chunking, precision: str) -> Steps:
    model = copy.deepcopy(model).requires_grad_(False)
    quantised = precision == "int8"
    if isinstance(model.codec, SeanetCodec):
        del model.codec.encoder
        swap(model, nn.ELU, lambda _: Elu())
        swap(model, nn.GroupNorm, TimeNorm)
        layer = int8.Int8Lstm if quantised else FusedLstm
        swap(model, Recurrent, lambda module: LoweredRecurrent(module, layer))
    if quantised:
        _quantise(model)
    return Steps(model, chunking, int8.Int8Attention if quantised else InPlaceAttention)


def _quantise(model: StarTSE) -> None:
    def linear(module: nn.Linear) -> nn.Module:
        # The one without a bias makes the position table, which is a constant.
        return module if module.bias is None else int8.Int8Linear(module.weight, module.bias)

    def conv(module: nn.Conv1d | nn.ConvTranspose1d) -> nn.Module:
        if module.weight.numel() < MIN_INT8_CONV_WEIGHTS:
            return module
        return int8.Int8Conv(module) if isinstance(module, nn.Conv1d) else int8.Int8Upsample(module)

    for stack in (model.encoder, model.selm, model.arlm):
        swap(stack.layers, nn.Linear, linear)
    model.selm.output = linear(model.selm.output)
    swap(model.codec, nn.Linear, linear)
    swap(model.codec, nn.Conv1d, conv)
    swap(model.codec, nn.ConvTranspose1d, conv)
