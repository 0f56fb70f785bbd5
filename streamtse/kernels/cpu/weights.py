"""Lays a model's stacks and codec out as the weights of the CPU's fused kernels."""

import math
from typing import Any, BinaryIO

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.calibration.int8 import quantise
from streamtse.kernels.cpu import (
    BYTE_LIMIT,
    HEADER_BYTES,
    LAYER_PARTS,
    TILE,
    WORD_LIMIT,
    tiles_for,
)
from streamtse.model.codecs.seanet import Conv, SeanetDecoder, Upsample
from streamtse.model.layers.stack import Layer, Stack
from streamtse.runtime.kernel_specs import ConvolutionSpec, StackShape, StackSpec, VocabularySpec

LARGEST_SUM = 2**31 - 1


def _whole_tiles(x: Tensor, axis: int = -1) -> Tensor:
    return F.pad(x, (0, 0) * (-1 - axis) + (0, -x.shape[axis] % TILE))


class WeightsWriter:
    """Each method appends to the file, and returns where things are in it."""

    def __init__(self, file: BinaryIO, wide: set[nn.Module]) -> None:
        """Layers in `wide` get 16 bits for each weight, and the rest 8."""
        self._file, self._wide = file, wide

    def stack(self, stack: Stack, distances: range) -> StackSpec:
        config = stack.config
        parts = [self._layer(layer, distances) for layer in stack.each_layer()]
        widest = max(config.width, config.feed_forward, stack.output.out_features)
        shape: StackShape = {
            "width": config.width,
            "heads": config.heads,
            "layers": config.layers,
            "relu": int(isinstance(stack.input_activation, nn.ReLU)),
            "farthest": distances[-1],
            "widest": tiles_for(widest) * TILE,
            "output_norm": self._norm(stack.output_norm),
        }
        return {"shape": shape, "parts": [[x[name] for name in LAYER_PARTS] for x in parts]}

    def vocabulary(self, stack: Stack, entries: Tensor) -> VocabularySpec:
        embedding, gain, shift = stack.embedding_constants(entries)
        return {
            "books": len(entries),
            "size": entries.shape[1],
            "embedding": self._write(embedding),
            "input_norm": self._write(gain, shift),
            "logits": self._linear(stack.output),
        }

    def seanet(self, decoder: SeanetDecoder) -> tuple[list[ConvolutionSpec], list[int]]:
        """Its convolutions in the order that they run, and its LSTM's matrices."""
        modules = list(decoder.modules())
        lstm: Any = next(x for x in modules if isinstance(x, nn.LSTM))

        def by_units(x: Tensor) -> Tensor:
            """tanh(x) is 2 sigmoid(2x) - 1, so that the kernel treats all four gates alike."""
            gates = x.unflatten(0, (4, -1)) * torch.tensor([1, 1, 2, 1])[:, None, None]
            return _whole_tiles(gates, -2).unflatten(1, (-1, TILE)).transpose(0, 1).flatten(0, 2)

        matrices = [
            self._matrix(by_units(weight), by_units(bias[:, None])[:, 0], lstm in self._wide)
            for w, r, a, b in lstm.all_weights
            for weight, bias in ((w, a + b), (r, 0 * b))
        ]
        return [self._convolution(x) for x in modules if isinstance(x, Conv | Upsample)], matrices

    def _layer(self, layer: Layer, distances: range) -> dict[str, int]:
        attention, fused = layer.attention, layer.attention.query_key_value

        def by_head(x: Tensor) -> Tensor:
            heads = x.unflatten(0, (3, attention.heads, -1)).transpose(0, 1).flatten(1, 2)
            return _whole_tiles(heads, -2).flatten(0, 1)

        table = _whole_tiles(attention.position_table(distances).flip(2)).mT.flatten(0, 1)
        biases = torch.stack([attention.content_bias, attention.position_bias], 1)
        projections = by_head(fused.weight), by_head(fused.bias[:, None])[:, 0]
        return {
            "attention_norm": self._norm(layer.attention_norm),
            "table": self._matrix(table, torch.zeros(len(table)), wide=False, any_bytes=True),
            "query_biases": self._write(biases),
            "projections": self._matrix(*projections, fused in self._wide),
            "output": self._linear(attention.output),
            "feed_forward_norm": self._norm(layer.feed_forward_norm),
            "expand": self._linear(layer.expand),
            "contract": self._linear(layer.contract),
        }

    def _convolution(self, module: Conv | Upsample) -> ConvolutionSpec:
        conv, stride = module.conv, module.stride * isinstance(module, Upsample)
        assert conv.bias is not None
        weight, bias = conv.weight.mT, conv.bias  # [outputs, taps, channels]
        if stride:  # each stride of output reads the frame before, and its own
            weight = conv.weight.unflatten(2, (2, stride)).flip(2).permute(3, 1, 2, 0).flatten(0, 1)
            bias = bias.repeat(stride)
        group = TILE // math.gcd(len(weight), TILE)
        shifted = torch.cat([F.pad(weight, (0, 0, i, group - 1 - i)) for i in range(group)])
        return {
            "matrix": self._matrix(shifted.flatten(1), bias.repeat(group), conv in self._wide),
            "norm": self._norm(module.norm),
            "channels": conv.in_channels,
            "outputs": conv.out_channels,
            "taps": weight.shape[1],
            "stride": stride,
            "group": group,
        }

    def _norm(self, norm: nn.LayerNorm | nn.GroupNorm) -> int:
        return self._write(norm.weight, norm.bias)

    def _linear(self, linear: nn.Linear) -> int:
        return self._matrix(linear.weight, linear.bias, linear in self._wide)

    def _matrix(self, weight: Tensor, bias: Tensor, wide: bool, any_bytes: bool = False) -> int:
        """With `any_bytes`, its limit also holds for other matrices of its height: the keys."""
        outputs, inputs = weight.shape
        limit = BYTE_LIMIT
        if wide:  # weights and inputs get equal shares of a sum's 32 bits
            spread = float(quantise(weight, 1, BYTE_LIMIT)[0].abs().sum(1).max()) / BYTE_LIMIT
            limit = min(int(math.sqrt(LARGEST_SUM / max(spread, 1))), WORD_LIMIT)
        cells, scales = quantise(weight, 1, limit)
        most = inputs * limit if any_bytes else max(int(cells.abs().sum(1).max()), 1)
        header = [inputs, outputs, cells.element_size(), min(LARGEST_SUM // most - 1, WORD_LIMIT)]
        tiles = _whole_tiles(F.pad(cells, (0, inputs % 2)), -2).unflatten(0, (-1, TILE))
        return self._write(
            F.pad(torch.tensor(header), (0, HEADER_BYTES // 8 - len(header))),
            _whole_tiles(scales[:, 0]),
            _whole_tiles(bias),
            tiles.unflatten(2, (-1, 2)).transpose(1, 2),
        )

    def _write(self, *tensors: Tensor) -> int:
        self._file.write(bytes(-self._file.tell() % HEADER_BYTES))
        start = self._file.tell()
        for x in tensors:
            self._file.write(x.detach().contiguous().numpy().data)
        return start
