"""Runs SEANet's decoder as Triton kernels."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from triton import cdiv

from streamtse.kernels.triton import convolution
from streamtse.kernels.triton.launcher import Launcher, span
from streamtse.model.codecs.seanet import Conv, Recurrent, Residual, SeanetDecoder, Upsample

SAMPLES_PER_BLOCK = 1024


class Filter(NamedTuple):
    """A convolution's weights, as the kernel reads them, and the GroupNorm that follows it."""

    weight: Tensor  # [outputs, taps, channels]
    bias: Tensor
    norm: tuple[Tensor, Tensor] | None = None  # the gain and the shift
    stride: int = 0  # of a transposed convolution, whose outputs are that many time steps


class Signal(NamedTuple):
    """A convolution's output, with what its reader needs to normalise and trim it."""

    values: Tensor  # [slots, stored time steps, channels]
    sums: Tensor | None = None  # [slots, parts, 2]
    gain: Tensor | None = None
    shift: Tensor | None = None
    first: int = 0
    trimmed: int = 0  # time steps that are left out, at both ends together

    @property
    def parts(self) -> int:
        """The number of partial sums for each slot."""
        return 0 if self.sums is None else self.sums.shape[1]


class SeanetKernels:
    """Plans the launches of a `SeanetDecoder`. It holds its own copy of the weights."""

    def __init__(self, decoder: SeanetDecoder, device: torch.device, launch: Launcher) -> None:
        self._launch, self._device = launch, device
        first, recurrent, *stages, _, last = decoder.layers
        assert isinstance(recurrent, Recurrent)
        self._eps = next(x.eps for x in decoder.modules() if isinstance(x, nn.GroupNorm))
        self._first, self._last = self._filter(first), self._filter(last)
        self._lstm = [self._lstm_layer(*weights) for weights in recurrent.lstm.all_weights]
        self._stages = []
        for upsample, residual in zip(stages[1::3], stages[2::3], strict=True):
            assert isinstance(residual, Residual)
            layers = upsample, residual.shortcut, residual.block[1], residual.block[3]
            self._stages.append([self._filter(layer) for layer in layers])

    def _placed(self, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return x.detach().to(self._device, dtype).clone(memory_format=torch.contiguous_format)

    def _filter(self, layer: nn.Module) -> Filter:
        assert isinstance(layer, Conv | Upsample)
        weight, bias, stride = layer.conv.weight, layer.conv.bias, 0
        assert bias is not None
        if isinstance(layer, Upsample):
            # Each input makes `stride` outputs, from itself and from the input before it.
            stride = layer.stride
            weight = weight.unflatten(2, (2, stride)).flip(2).permute(3, 1, 2, 0).flatten(0, 1)
            bias = bias.repeat(stride)
        else:
            weight = weight.mT
        norm = self._placed(layer.norm.weight), self._placed(layer.norm.bias)
        return Filter(self._placed(weight, torch.float16), self._placed(bias), norm, stride)

    def _lstm_layer(self, *weights: Tensor) -> tuple[Filter, Tensor]:
        """Return the input's and the recurrent weights, with each unit's gates side by side."""
        inputs, recurrent, bias, other_bias = (
            x.unflatten(0, (4, -1)).transpose(0, 1).flatten(0, 1) for x in weights
        )
        gates = Filter(
            self._placed(inputs[:, None], torch.float16), self._placed(bias + other_bias)
        )
        return gates, self._placed(recurrent, torch.float16)

    def decode(self, latents: Tensor) -> Tensor:
        """Decode latents [slots, frames, dimension] to [slots, samples]."""
        x = other = self._convolve(self._first, Signal(latents), elu=False)
        for gates, recurrent in self._lstm:
            inputs = self._convolve(gates, other, elu=False, dtype=torch.float32)
            other = Signal(self._recur(inputs.values, recurrent))
        for upsample, shortcut, narrow, widen in self._stages:
            x = self._convolve(upsample, x, other)
            other = self._convolve(widen, self._convolve(narrow, x))
            x = self._convolve(shortcut, x, elu=False)
        x = self._convolve(self._last, x, other, dtype=torch.float32)
        slots, length, _ = x.values.shape
        samples = self._launch.empty(latents, slots, length)
        self._launch(
            convolution.normalise,
            (cdiv(length, SAMPLES_PER_BLOCK), slots),
            *(*x[:4], samples, x.parts, length),
            EPS=self._eps,
            ROWS=SAMPLES_PER_BLOCK,
        )
        return samples

    def _convolve(
        self,
        layer: Filter,
        a: Signal,
        b: Signal | None = None,
        elu: bool = True,
        dtype: torch.dtype = torch.float16,
    ) -> Signal:
        """Convolve the sum of `a` and `b`."""
        launch, (outputs, taps, channels) = self._launch, layer.weight.shape
        slots, stored, _ = a.values.shape
        length = stored - a.trimmed
        total = length + 1 if layer.stride else length
        tile = launch.tile(total, outputs, channels, slots)
        grid = cdiv(total, tile.ROWS), cdiv(outputs, tile.COLUMNS), slots
        out = launch.empty(a.values, slots, total, outputs, dtype=dtype)
        sums = launch.empty(a.values, slots, grid[0] * grid[1], 2)
        launch(
            convolution.convolve,
            grid,
            *(*a[:4], *(b[:4] if b else [None] * 4), layer.weight, layer.bias, out, sums),
            *(a.parts, b.parts if b else 0, stored, a.first, length, total),
            CHANNELS=channels,
            OUTPUTS=outputs,
            TAPS=taps,
            REFLECT=not layer.stride,
            ACTIVATION="elu" if elu else "none",
            EPS=self._eps,
            **tile._asdict(),
        )
        if layer.norm is None:
            return Signal(out)
        stride = layer.stride
        out = out.view(slots, total * max(stride, 1), -1)
        return Signal(out, sums, *layer.norm, stride - stride // 2, stride)

    def _recur(self, gates: Tensor, weight: Tensor) -> Tensor:
        """Run an LSTM layer, from its inputs' `gates` [slots, time, 4 * width] to its outputs."""
        launch, (slots, length, _), width = self._launch, gates.shape, weight.shape[1]
        hidden = launch.empty(gates, slots, length, width, dtype=torch.float16)
        cell = launch.empty(gates, slots, width)
        rows, columns, depth = launch.tile(slots, 4 * width, width)
        units = columns // 4
        if slots <= launch.tuning.few_rows:
            rows, units = 1, launch.tuning.lstm_units
        for time in range(length):
            launch(
                convolution.lstm_step,
                (cdiv(width, units), cdiv(slots, rows)),
                *(gates, weight, hidden, cell, time, length, slots),
                WIDTH=width,
                WIDTH_SPAN=span(width),
                ROWS=rows,
                UNITS=units,
                DEPTH=depth,
            )
        return hidden
