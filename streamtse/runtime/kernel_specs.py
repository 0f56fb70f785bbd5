"""The entries of a manifest that describe its kernels: Numba's on a CPU, and Triton's on a GPU.

The entries that are `TypedDict`s are passed on as keywords, to the kernels or to their compiler.
"""

from dataclasses import dataclass, field
from typing import Literal, NotRequired, TypedDict

import msgspec

from streamtse.runtime.tensor_spec import TensorSpec


class SubgraphCall(msgspec.Struct, frozen=True, tag="subgraph"):
    """Runs the ONNX subgraph that is stored as `<graph>.onnx`."""

    graph: str


class KernelOptions(TypedDict, total=False):
    """The arguments of a CPU kernel that are fixed at export."""

    stack: str  # the name of the stack to run
    cached: int  # 1 if the stack reads and writes the stream's KV cache, else 0
    part: str  # the name of the part of Mimi to run, and of the buffer that holds its state


class KernelCall(msgspec.Struct, frozen=True, tag="kernel"):
    """Runs a fused CPU kernel on named values, and gives its result a name."""

    kernel: Literal["layers", "cache", "decode", "seanet", "mimi_convolutions", "mimi_transformer"]
    inputs: list[str]
    output: str
    options: KernelOptions


Call = SubgraphCall | KernelCall


class StackShape(TypedDict):
    """The dimensions of a fused stack of transformer layers."""

    width: int
    heads: int
    layers: int
    relu: int  # 1 if the input layer ends in a ReLU, else 0
    farthest: int  # the relative distance at which the position tables start
    widest: int  # the most inputs or outputs of any matrix, rounded up to whole tiles
    output_norm: int  # a byte offset in the weights


class VocabularySpec(TypedDict):
    """What the decode kernel needs in order to embed and sample a stack's tokens."""

    books: int  # the number of codebooks
    size: int  # the number of tokens in each
    # These three are byte offsets in the weights.
    embedding: int
    input_norm: int
    logits: int


class StackSpec(TypedDict):
    """Describes a fused stack, and locates its weights."""

    shape: StackShape
    parts: list[list[int]]  # byte offsets, [layers, kernels.cpu.LAYER_PARTS]
    vocabulary: NotRequired[VocabularySpec]  # only for a stack that generates tokens


class ConvolutionSpec(TypedDict):
    """Describes one convolution of the fused codec decoder, and locates its weights."""

    # These two are byte offsets in the weights.
    matrix: int
    norm: int
    channels: int  # of its input
    outputs: int
    taps: int
    stride: int  # of a transposed convolution, and 0 for any other
    group: int  # how many time steps one row of the matrix product computes


@dataclass(frozen=True)
class Fused:
    """Says what the CPU's fused kernels run, and where their weights are in `fused.bin`."""

    layout: int  # the version of that file's layout
    calls: dict[str, list[Call]]  # graph -> the subgraphs and kernels that compute it, in order
    stacks: dict[str, StackSpec]
    convolutions: list[ConvolutionSpec]  # of the codec's decoder, in the order that they run
    lstm: list[int]  # the byte offsets of the matrices of that decoder's LSTM
    # Part of Mimi -> a row for each layer, which its kernel describes.
    mimi: dict[str, list[list[int]]] = field(default_factory=dict)


class KernelSource(TypedDict):
    """Says how to compile one Triton function to a cubin."""

    function: str  # with its module, as in "linear.project"
    types: list[str]  # Triton's type for each argument, such as *fp16, or constexpr for None
    sizes: dict[str, bool | int | float | str]  # the compile-time constants
    warps: int
    stages: int  # of the pipelines that load ahead within a loop
    early: bool  # whether it may start before the launch before it has ended


class CompiledKernel(TypedDict):
    """What a launch needs to know about a cubin."""

    name: str
    parameters: int
    shared_bytes: int
    early: bool  # as the source asks, if the architecture allows it


class KernelLaunch(msgspec.Struct, frozen=True, tag="launch"):
    """Launches one cubin on a grid of `blocks`."""

    cubin: str
    blocks: list[int]
    arguments: list[str | int]  # a string names a buffer, a weight or scratch memory


class Subgraph(msgspec.Struct, frozen=True, tag="subgraph"):
    """Runs the ONNX subgraph `<graph>.onnx`, or its engine, on named buffers."""

    graph: str
    inputs: list[str]
    outputs: list[str]


@dataclass(frozen=True)
class SplitGraph:
    """Computes a graph on a GPU with kernels for some `parts` of the model."""

    parts: list[str]
    calls: list[Subgraph | KernelLaunch]
    scratch: dict[str, TensorSpec]


@dataclass(frozen=True)
class GpuKernels:
    """The graphs of a GPU bundle that have a second form, with Triton's kernels."""

    source_hash: str  # of the kernels that the launches were planned for
    graphs: dict[str, SplitGraph]
    sources: dict[str, KernelSource]  # by the cubin's file name
    compiled: dict[str, CompiledKernel] = field(default_factory=dict)  # empty until compiled


def weights_file(part: str) -> str:
    """Return the name of the file that holds a part's weights, as Triton's kernels read them."""
    return f"kernels.{part}.npz"
