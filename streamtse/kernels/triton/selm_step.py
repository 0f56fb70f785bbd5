"""Plans a model's SELM decode step as Triton kernel launches, and the constants that they read."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from streamtse.chunking import Chunking
from streamtse.model.base import Model
from streamtse.model.layers.stack import Attention
from streamtse.model.startse.network import SELM_PADDING, StarTSE
from streamtse.runtime.backends.cuda.kernel_runner import CONSTANTS
from streamtse.runtime.kernel_specs import KernelLaunch, KernelSource, KernelStep
from streamtse.runtime.tensor_spec import TensorSpec

# Small enough that each launch has more blocks than a card has multiprocessors.
WEIGHTS_PER_BLOCK = 2048
KEYS_PER_BLOCK = 64
WARPS = 4
INTEGER_STATE = ("tokens", "frame", "position", "prefix_length", "top_k")


def supports(model: Model, formats: dict[str, str]) -> bool:
    """Return whether the kernels fit: a StarTSE whose SELM is all FP16, with no convolution."""
    kinds = {kind for name, kind in formats.items() if name.startswith("selm.")}
    return isinstance(model, StarTSE) and kinds == {"fp16"} and not model.config.selm.conv_kernel


@torch.no_grad()
def write_selm_step(model: StarTSE, chunking: Chunking, folder: Path) -> KernelStep:
    """Save the constants in `folder`, and return the launches, not yet compiled."""
    writer, selm, size = _Writer(model, chunking), model.selm, model.config.codebook_size
    embedding = selm.embedding_constants(model.vocabularies()["selm"])
    writer.launch(
        "embed",
        [1, 1],
        ["tokens", "frame", *embedding, "residual"],
        SIZE=size,
        **_with_spans(WIDTH=selm.config.width),
        EPS=selm.input_norm.eps,
    )
    for index, layer in enumerate(selm.each_layer()):
        attention = layer.attention
        writer.project("residual", layer.attention_norm, attention.query_key_value, "projections")
        writer.attend(attention, f"selm.{index}")
        writer.project("attended", None, attention.output, "residual")
        writer.project("residual", layer.feed_forward_norm, layer.expand, "expanded", relu=True)
        writer.project("expanded", None, layer.contract, "residual")
    # The output layer's rows for real tokens, as a stream never samples the end token.
    token_rows = model.token_logits(torch.arange(selm.output.out_features)).flatten()
    writer.project("residual", selm.output_norm, selm.output, "logits", rows=token_rows)
    writer.launch(
        "sample",
        [1, 1],
        ["logits", "uniform", "top_k", "tokens", "frame"],
        **_with_spans(SIZE=size, MOST=model.config.top_k),
    )
    np.savez(folder / CONSTANTS, allow_pickle=False, **writer.constants)
    return writer.step


def _with_spans(**sizes: int) -> dict[str, int]:
    """Add each size's `_SPAN`, the next power of two, since Triton's ranges must be one."""
    return sizes | {f"{name}_SPAN": 1 << (size - 1).bit_length() for name, size in sizes.items()}


class _Writer:
    """Collects a step's launches, their distinct kernels, and their constants."""

    def __init__(self, model: StarTSE, chunking: Chunking) -> None:
        config, self.layout = model.config.selm, model.layouts(chunking)["selm"]
        self.prompt = self.layout.block - model.codec.frames(chunking) + 1
        self.parts = math.ceil(self.layout.capacity / KEYS_PER_BLOCK)
        self.constants: dict[str, Any] = {}
        sizes = {
            "residual": config.width,
            "projections": 3 * config.width,
            "attended": config.width,
            "expanded": config.feed_forward,
            "sums": self.parts * config.width,
            "totals": self.parts * config.heads * 2,
        }
        scratch = {name: TensorSpec([size], "float32") for name, size in sizes.items()}
        self.step = KernelStep("selm_step", {}, [], scratch)

    def launch(
        self, function: str, blocks: list[int], arguments: list[str | Tensor], **sizes: float
    ) -> None:
        """Add a launch on a grid of `blocks`. A string names a buffer; a tensor is a constant."""
        names, pointers = [], []
        for argument in arguments:
            if isinstance(argument, str):
                half = argument.endswith((".key", ".value"))
                names.append(argument)
            else:
                half = argument.dtype == torch.float16
                names.append(f"constant{len(self.constants)}")
                self.constants[names[-1]] = argument.detach().contiguous().numpy()
            pointers.append("*i64" if names[-1] in INTEGER_STATE else "*fp16" if half else "*fp32")
        source = KernelSource(function=function, pointers=pointers, sizes=sizes, warps=WARPS)
        sources = self.step.sources
        same = (cubin for cubin, known in sources.items() if known == source)
        cubin = next(same, f"{function}{len(sources)}.cubin")
        sources[cubin] = source
        self.step.launches.append(KernelLaunch(cubin, blocks, names))

    def project(
        self,
        inputs: str,
        norm: nn.LayerNorm | None,
        linear: nn.Linear,
        output: str,
        relu: bool = False,
        rows: Tensor | slice = slice(None),
    ) -> None:
        """Add a linear layer between two buffers. With no `norm`, it adds to its output."""
        weight, bias = linear.weight[rows].half(), linear.bias[rows]
        sizes = _with_spans(WIDTH=weight.shape[1])
        block_rows = max(WEIGHTS_PER_BLOCK // sizes["WIDTH_SPAN"], 1)
        affine: list[str | Tensor] = [norm.weight, norm.bias] if norm else [inputs, inputs]
        self.launch(
            "project",
            [math.ceil(len(weight) / block_rows), 1],
            [inputs, *affine, weight, bias, output],
            **sizes,
            OUTPUTS=len(weight),
            ROWS=block_rows,
            EPS=norm.eps if norm else 0.0,
            RELU=relu,
        )

    def attend(self, attention: Attention, cache: str) -> None:
        """Add the two launches of one layer's attention over the KV cache named `cache`."""
        layout, head = self.layout, _with_spans(HEAD=attention.head_width)
        biases = torch.stack([attention.content_bias, attention.position_bias])
        table = attention.position_table(layout.distances).mT.half()
        self.launch(
            "attend",
            [attention.heads, self.parts],
            [
                "projections",
                biases,
                table,
                f"{cache}.key",
                f"{cache}.value",
                "position",
                "frame",
                "prefix_length",
                "sums",
                "totals",
            ],
            HEADS=attention.heads,
            **head,
            PREFIX=layout.prefix,
            BLOCK=layout.block,
            BLOCKS=layout.blocks,
            PROMPT=self.prompt,
            PADDING=SELM_PADDING,
            KEYS=KEYS_PER_BLOCK,
            SCALE=attention.head_width**-0.5,
        )
        sizes = head | _with_spans(PARTS=self.parts)
        self.launch("merge", [attention.heads, 1], ["sums", "totals", "attended"], **sizes)
