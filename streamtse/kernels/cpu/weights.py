"""Writes a model's stacks and codec to fused.bin, in the layout that the CPU's kernels read."""

import math
from typing import Any, BinaryIO

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.calibration.int8 import quantise
from streamtse.kernels.cpu import (
    HEADER_BYTES,
    INT8_LIMIT,
    INT16_LIMIT,
    LAYER_PARTS,
    TILE,
    tiles_for,
)
from streamtse.model.codecs.mimi.convolutions import CausalConv, Convolutions
from streamtse.model.codecs.mimi.transformer import RotaryLayer, Transformer
from streamtse.model.codecs.seanet import Conv, SeanetDecoder, Upsample
from streamtse.model.layers.stack import Layer, Stack
from streamtse.runtime.kernel_specs import ConvolutionSpec, StackShape, StackSpec, VocabularySpec

LARGEST_SUM = 2**31 - 1


def _pad_to_tiles(x: Tensor, axis: int = -1) -> Tensor:
    """Pad an axis, counted from the end, with zeros to a multiple of TILE."""
    return F.pad(x, (0, 0) * (-1 - axis) + (0, -x.shape[axis] % TILE))


class WeightsWriter:
    """Appends weights to a file. Each method returns their byte offsets, for the manifest."""

    def __init__(self, file: BinaryIO, int16_layers: set[nn.Module]) -> None:
        """The layers in `int16_layers` get INT16 weights, and all others INT8."""
        self._file, self._int16_layers = file, int16_layers

    def stack(self, stack: Stack, distances: range) -> StackSpec:
        """Write a stack's layers and final norm, with position tables that cover `distances`."""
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
        """Write what the decode loop adds to a stack: its embeddings and its output layer.

        `entries` [books, size, inputs] are the tokens' vectors.
        """
        embedding, gain, shift = stack.embedding_constants(entries)
        return {
            "books": len(entries),
            "size": entries.shape[1],
            "embedding": self._write(embedding),
            "input_norm": self._write(gain, shift),
            "logits": self._linear(stack.output),
        }

    def seanet(self, decoder: SeanetDecoder) -> tuple[list[ConvolutionSpec], list[int]]:
        """Write a decoder. Return its convolutions in running order, and its LSTM's offsets."""
        modules = list(decoder.modules())
        lstm: Any = next(x for x in modules if isinstance(x, nn.LSTM))

        def by_units(x: Tensor) -> Tensor:
            """Reorder the rows of [4 * units, n], so that each TILE units' gates are together.

            The cell gate is doubled. As tanh(x) = 2 sigmoid(2x) - 1, the kernel can then apply a
            sigmoid to all four gates.
            """
            gates = x.unflatten(0, (4, -1)) * torch.tensor([1, 1, 2, 1])[:, None, None]
            return _pad_to_tiles(gates, -2).unflatten(1, (-1, TILE)).transpose(0, 1).flatten(0, 2)

        matrices = [
            self._matrix(
                by_units(weight), by_units(bias[:, None])[:, 0], lstm in self._int16_layers
            )
            for w, r, a, b in lstm.all_weights
            for weight, bias in ((w, a + b), (r, 0 * b))
        ]
        return [self._convolution(x) for x in modules if isinstance(x, Conv | Upsample)], matrices

    def _layer(self, layer: Layer, distances: range) -> dict[str, int]:
        attention, fused = layer.attention, layer.attention.query_key_value

        def by_head(x: Tensor) -> Tensor:
            """Reorder the rows of [3 * width, n], so that each head's fill whole tiles."""
            heads = x.unflatten(0, (3, attention.heads, -1)).transpose(0, 1).flatten(1, 2)
            return _pad_to_tiles(heads, -2).flatten(0, 1)

        table = _pad_to_tiles(attention.position_table(distances).flip(2)).mT.flatten(0, 1)
        biases = torch.stack([attention.content_bias, attention.position_bias], 1)
        projections = by_head(fused.weight), by_head(fused.bias[:, None])[:, 0]
        return {
            "attention_norm": self._norm(layer.attention_norm),
            "table": self._matrix(table, torch.zeros(len(table)), int16=False, worst_case=True),
            "query_biases": self._write(biases),
            "projections": self._matrix(*projections, fused in self._int16_layers),
            "output": self._linear(attention.output),
            "feed_forward_norm": self._norm(layer.feed_forward_norm),
            "expand": self._linear(layer.expand),
            "contract": self._linear(layer.contract),
        }

    def mimi(self, part: Convolutions | Transformer) -> list[list[int]]:
        """Write a part of Mimi, and return each layer's row in the table that its kernel reads."""
        if isinstance(part, Convolutions):
            return [self._causal_convolution(layer) for layer in part.chain]
        return [self._rotary_layer(layer) for layer in part.chain]

    def _causal_convolution(self, layer: CausalConv) -> list[int]:
        conv, stride = layer.conv, layer.conv.stride[1]
        assert conv.bias is not None
        matrix, group = self._grouped(conv, conv.weight[:, :, 0].mT, conv.bias, stride)
        shape = layer.inputs, conv.out_channels, layer.history, stride, layer.upsampling, group
        return [matrix, *shape, int(layer.activation is not None), int(layer.residual)]

    def _rotary_layer(self, layer: RotaryLayer) -> list[int]:
        def scaled(linear: nn.Linear, scale: Tensor) -> int:
            weight, bias = linear.weight * scale[:, None], linear.bias * scale
            return self._matrix(weight, bias, linear in self._int16_layers)

        return [
            self._norm(layer.attention_norm),
            self._linear(layer.attention.query_key_value),
            scaled(layer.attention.output, layer.attention_scale),
            self._norm(layer.feed_forward_norm),
            self._linear(layer.expand),
            scaled(layer.contract, layer.feed_forward_scale),
        ]

    def _grouped(
        self, conv: nn.Module, weight: Tensor, bias: Tensor, stride: int = 1
    ) -> tuple[int, int]:
        """Write a convolution [outputs, taps, channels]. Also return the positions in one row.

        A row computes several positions, from shifted copies of the weights, to fill its tiles.
        """
        group = TILE // math.gcd(len(weight), TILE)
        shifts = ((0, 0, i * stride, (group - 1 - i) * stride) for i in range(group))
        shifted = torch.cat([F.pad(weight, shift) for shift in shifts]).flatten(1)
        return self._matrix(shifted, bias.repeat(group), conv in self._int16_layers), group

    def _convolution(self, module: Conv | Upsample) -> ConvolutionSpec:
        conv = module.conv
        stride = module.stride if isinstance(module, Upsample) else 0
        assert conv.bias is not None
        weight, bias = conv.weight.mT, conv.bias  # [outputs, taps, channels]
        if stride:  # each `stride` outputs depend on two input frames: the previous and their own
            weight = conv.weight.unflatten(2, (2, stride)).flip(2).permute(3, 1, 2, 0).flatten(0, 1)
            bias = bias.repeat(stride)
        matrix, group = self._grouped(conv, weight, bias)
        return {
            "matrix": matrix,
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
        return self._matrix(linear.weight, linear.bias, linear in self._int16_layers)

    def _matrix(self, weight: Tensor, bias: Tensor, int16: bool, worst_case: bool = False) -> int:
        """Quantise and write a linear layer [outputs, inputs], as an `arithmetic.Matrix`.

        Its header gives the largest activation at which no sum overflows. With `worst_case`, that
        holds for any INT8 matrix with as many inputs. The position table needs this, because its
        limit is also used for the product with the keys.
        """
        outputs, inputs = weight.shape
        limit = INT8_LIMIT
        if int16:  # weights and activations get equal shares of a sum's 32 bits
            spread = float(quantise(weight, 1, INT8_LIMIT)[0].abs().sum(1).max()) / INT8_LIMIT
            limit = min(int(math.sqrt(LARGEST_SUM / max(spread, 1))), INT16_LIMIT)
        quantised, scales = quantise(weight, 1, limit)
        largest_row_sum = (
            inputs * limit if worst_case else max(int(quantised.abs().sum(1).max()), 1)
        )
        header = [
            inputs,
            outputs,
            quantised.element_size(),
            min(LARGEST_SUM // largest_row_sum - 1, INT16_LIMIT),
        ]
        tiles = _pad_to_tiles(F.pad(quantised, (0, inputs % 2)), -2).unflatten(0, (-1, TILE))
        return self._write(
            F.pad(torch.tensor(header), (0, HEADER_BYTES // 8 - len(header))),
            _pad_to_tiles(scales[:, 0]),
            _pad_to_tiles(bias),
            tiles.unflatten(2, (-1, 2)).transpose(1, 2),
        )

    def _write(self, *tensors: Tensor) -> int:
        self._file.write(bytes(-self._file.tell() % HEADER_BYTES))
        start = self._file.tell()
        for x in tensors:
            self._file.write(x.detach().contiguous().numpy().data)
        return start
