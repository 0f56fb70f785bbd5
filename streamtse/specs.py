"""What a model tells the runtime about itself, through a bundle's manifest."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CodecSpec:
    """A codec's timing and vocabulary."""

    name: str
    sample_rate: int  # that it works at inside. It takes and returns samples at 16 kHz
    hop: int  # 16 kHz samples in one frame of tokens
    delay: int  # 16 kHz samples that a stream holds back after each chunk
    codebooks: int
    codebook_size: int
    # Whether it makes speech anew. If not, it filters the mixture, and keeps the mixture's phase.
    generative: bool = True


@dataclass(frozen=True)
class DecodingSpec:
    """How to generate tokens for a model that encodes each segment or window afresh.

    A model that keeps its caches from chunk to chunk has none: its programs say it all.
    """

    stacks: tuple[str, ...]  # the language models, in order. Each has a prefill and a step graph
    then: tuple[str, ...]  # graphs to run once all tokens are generated
    encoder_axis: str  # the name of the dynamic axis that counts the encoder's frames
    encoder_hop: int
    centred: bool  # whether the encoder reads a hop of zeros at each end of its input
    end_token: int | None = None  # for a model whose published procedure stops by itself
