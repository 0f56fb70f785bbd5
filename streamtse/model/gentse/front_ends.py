"""GenTSE's frozen front ends, WavLM and DAC's encoder, from `transformers`."""

import dataclasses
from typing import Any, Self

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers.models.dac.modeling_dac import DacEncoder
from transformers.models.wavlm.modeling_wavlm import WavLMAttention

from streamtse.chunking import GENTSE_HOP
from streamtse.model.gentse.config import DacShape, WavLmShape, shape_from
from streamtse.pretrained import pretrained


class _ExportableAttention(WavLMAttention):
    """WavLM's attention, rewritten to call its linear layers as modules.

    The original reads their weights directly, so they could be neither calibrated nor quantised.
    """

    def compute_bias(self, queries: int, keys: int) -> Tensor:
        """Return the position bias [heads, queries, keys], looked up in a constant table.

        The buckets come from a logarithm, and a backend that rounded it differently at run time
        would choose another bucket.
        """
        max_distance, device = self.max_distance, self.rel_attn_embed.weight.device
        buckets = self._relative_positions_bucket(
            torch.arange(-max_distance, max_distance + 1, device=device)
        )
        distance = torch.arange(keys, device=device) - torch.arange(queries, device=device)[:, None]
        table = self.rel_attn_embed(buckets)
        return F.embedding(
            distance.clamp(-max_distance, max_distance) + max_distance, table
        ).permute(2, 0, 1)

    def torch_multi_head_self_attention(self, x: Tensor, _: Any, bias: Tensor, *__: Any) -> Any:
        """Map [slots, frames, width] to the same shape, adding `bias` to the scores."""
        query, key, value = (
            layer(x).unflatten(2, (self.num_heads, -1)).transpose(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        rest = (z.to(query.dtype) for z in (key, value, bias.unflatten(0, (-1, self.num_heads))))
        attended = F.scaled_dot_product_attention(query, *rest)
        return self.out_proj(attended.transpose(1, 2).flatten(2)), None


def _truncated(wavlm: Any, layers: int) -> Any:
    """Cut WavLM in place, so that its output is the hidden state after `layers` layers."""
    encoder = wavlm.encoder
    encoder.layers = encoder.layers[:layers]
    if wavlm.config.do_stable_layer_norm:
        encoder.layer_norm = nn.Identity()
    parametrize.remove_parametrizations(encoder.pos_conv_embed.conv, "weight")
    # This keeps the residual stream in FP32 when the layers run in FP16.
    encoder.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    for layer in encoder.layers:
        layer.attention.__class__ = _ExportableAttention
    return wavlm


class FrontEnds(nn.Module):
    """Extracts semantic features with WavLM and acoustic features with DAC, 50 frames a second."""

    def __init__(self, wavlm: WavLmShape, dac: DacShape) -> None:
        super().__init__()
        config = transformers.WavLMConfig(**dataclasses.asdict(wavlm), mask_time_prob=0.0)
        self.wavlm = _truncated(transformers.WavLMModel(config), wavlm.num_hidden_layers)
        # Initialised again: its weight norm sums in parallel, so the weights of a seeded model
        # would vary with the number of threads.
        self.wavlm.encoder.pos_conv_embed.conv.reset_parameters()
        self.dac = DacEncoder(sizes := transformers.DacConfig(**dataclasses.asdict(dac)))
        self.widths = [wavlm.hidden_size, sizes.hidden_size]
        receptive_field = 1
        for kernel, stride in zip(wavlm.conv_kernel[::-1], wavlm.conv_stride[::-1], strict=True):
            receptive_field = (receptive_field - 1) * stride + kernel
        overhang = receptive_field - GENTSE_HOP
        self._padding = overhang // 2, overhang - overhang // 2  # which centres WavLM's frames

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, because the front ends are frozen."""
        return super().train(False)

    def semantic(self, samples: Tensor) -> Tensor:
        """Return WavLM's frames [slots, frames, width] for audio [slots, samples] of unit power."""
        return self.wavlm(F.pad(samples, self._padding)).last_hidden_state.float()

    def acoustic(self, samples: Tensor) -> Tensor:
        """Return DAC's frames [slots, frames, width] for audio [slots, samples]."""
        return self.dac(samples[:, None]).mT.float()


def pretrained_wavlm(name: str, layers: int) -> tuple[WavLmShape, dict[str, Tensor]]:
    """Load a pretrained WavLM, and return the sizes and weights of its first `layers` layers."""
    model = pretrained("WavLMModel", name)
    shape = _shape(WavLmShape, model.config)
    if layers > shape.num_hidden_layers:
        raise ValueError(f"it has no layer {layers}")
    state = _truncated(model, layers).state_dict()
    state.pop("masked_spec_embed", None)
    return dataclasses.replace(shape, num_hidden_layers=layers), state


def pretrained_dac(name: str) -> tuple[DacShape, dict[str, Tensor]]:
    """Load a pretrained 16 kHz DAC, and return its encoder's sizes and weights."""
    model = pretrained("DacModel", name)
    if model.config.sampling_rate != 16_000:
        raise ValueError(f"it is for {model.config.sampling_rate} Hz, and not 16 kHz")
    return _shape(DacShape, model.config), model.encoder.state_dict()


def _shape(kind: Any, config: Any) -> Any:
    return shape_from(kind, {x.name: getattr(config, x.name) for x in dataclasses.fields(kind)})
