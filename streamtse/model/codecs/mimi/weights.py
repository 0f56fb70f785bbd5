"""Reads Kyutai's weights for Mimi, from Hugging Face or a folder, in `transformers`' format."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import safetensors
import torch
import torch.nn.functional as F
from torch import Tensor

from streamtse.errors import CheckpointError
from streamtse.model.codecs.mimi.convolutions import Convolutions
from streamtse.model.codecs.mimi.network import RELEASED, Mimi, MimiSizes

REPOSITORY, FILE = "kyutai/mimi", "model.safetensors"
# Pinned, because checkpoints do not hold Mimi's weights and must always sound the same.
REVISION = "89091b3e466eb6a9d11e537bf26b144f194978f7"
FOLDER_VARIABLE = "STREAMTSE_MIMI"
QUANTISERS = [f"quantizer.{kind}_residual_vector_quantizer" for kind in ("semantic", "acoustic")]
SMALLEST_USAGE = 1e-5
FETCH = (
    f"fetch {FILE} from https://huggingface.co/{REPOSITORY} into a folder, and set "
    f"{FOLDER_VARIABLE} to that folder"
)
Read = Callable[[str], Tensor]
Named = Iterator[tuple[str, Tensor]]


def weights_file() -> Path:
    """Return the path of Mimi's weights, downloading them on first use unless a folder is named."""
    if folder := os.environ.get(FOLDER_VARIABLE):
        return Path(folder, FILE)
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(REPOSITORY, FILE, revision=REVISION))
    except Exception as error:  # from the client, or from the HTTP library under it
        raise CheckpointError(
            f"Cannot download the codec {REPOSITORY} ({type(error).__name__}). Check the network "
            f"and that HF_HOME or the home folder is writable, or {FETCH}."
        ) from error


def frozen_mimi(sizes: MimiSizes = RELEASED) -> Mimi:
    """Load Mimi with Kyutai's weights. One of any other size has seeded random weights."""
    if sizes == RELEASED:
        return _released().requires_grad_(False).eval()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return Mimi(sizes).requires_grad_(False).eval()


def _released() -> Mimi:
    path = weights_file()
    with torch.device("meta"):
        mimi = Mimi(RELEASED)
    try:
        with safetensors.safe_open(path, "pt") as file:
            weights = dict(_converted(mimi, lambda name: file.get_tensor(name).float()))
        mimi.load_state_dict({name: x.contiguous() for name, x in weights.items()}, assign=True)
    except (OSError, safetensors.SafetensorError, RuntimeError) as error:
        raise CheckpointError(
            f"{path} is missing, is damaged or is not Mimi's weights. Please {FETCH}."
        ) from error
    for half in (mimi.encoder, mimi.decoder):
        half.convolutions.to(memory_format=torch.channels_last)
    return mimi


def _converted(mimi: Mimi, read: Read) -> Named:
    for side, half in (("encoder", mimi.encoder), ("decoder", mimi.decoder)):
        yield from _convolutions(side, half.convolutions, read)
        for index in range(len(half.transformer.chain)):
            for name, x in _layer(f"{side}_transformer.layers.{index}", read):
                yield f"{side}.transformer.layers.{index}.{name}", x
    inputs = torch.cat([read(f"{name}.input_proj.weight")[..., 0] for name in QUANTISERS])
    yield from _linear("encoder.output", inputs @ read("downsample.conv.weight").mT.flatten(1))
    outputs = [read(f"{name}.output_proj.weight")[..., 0] for name in QUANTISERS]
    yield from _linear("decoder.input", torch.cat(outputs, 1))
    yield "decoder.upsample", read("upsample.conv.weight")[:, 0].T.unflatten(0, (2, -1))
    semantic, acoustic = (
        read(f"{name}.layers.0.codebook.embed_sum")
        / read(f"{name}.layers.0.codebook.cluster_usage").clamp(min=SMALLEST_USAGE)[:, None]
        for name in QUANTISERS
    )
    width = semantic.shape[1]
    books = F.pad(semantic, (0, width)), F.pad(acoustic, (width, 0))
    yield "codebooks.entries", torch.stack(books)


def _convolutions(side: str, convolutions: Convolutions, read: Read) -> Named:
    """The file's list of layers counts each ELU, and has one entry for each residual block."""
    chain, entry = convolutions.chain, 0
    for index, layer in enumerate(chain):
        if layer.residual:
            source = f"{entry}.block.3"
        elif index + 1 < len(chain) and chain[index + 1].residual:
            source = f"{(entry := entry + 1)}.block.1"
        else:
            source = str(entry := entry + 2 * bool(layer.activation))
        weight, bias = (read(f"{side}.layers.{source}.conv.{part}") for part in ("weight", "bias"))
        if layer.upsampling > 1:  # the kernel's second half applies to the previous input
            weight = weight.unflatten(2, (2, -1)).flip(2).permute(3, 1, 0, 2).flatten(0, 1)
            bias = bias.repeat(layer.upsampling)
        yield f"{side}.convolutions.layers.{index}.conv.weight", weight[:, :, None]
        yield f"{side}.convolutions.layers.{index}.conv.bias", bias


def _layer(source: str, read: Read) -> Named:
    projections = [read(f"{source}.self_attn.{kind}_proj.weight") for kind in "qkv"]
    yield from _linear("attention.query_key_value", torch.cat(projections))
    yield from _linear("attention.output", read(f"{source}.self_attn.o_proj.weight"))
    yield from _linear("expand", read(f"{source}.mlp.fc1.weight"))
    yield from _linear("contract", read(f"{source}.mlp.fc2.weight"))
    yield "attention_scale", read(f"{source}.self_attn_layer_scale.scale")
    yield "feed_forward_scale", read(f"{source}.mlp_layer_scale.scale")
    for part in ("weight", "bias"):
        yield f"attention_norm.{part}", read(f"{source}.input_layernorm.{part}")
        yield f"feed_forward_norm.{part}", read(f"{source}.post_attention_layernorm.{part}")


def _linear(name: str, weight: Tensor) -> Named:
    """Mimi's linear layers have no bias, but every quantised form of a layer expects one."""
    yield f"{name}.weight", weight
    yield f"{name}.bias", torch.zeros(len(weight))
