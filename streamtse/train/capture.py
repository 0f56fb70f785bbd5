"""Training steps as CUDA graphs. A small model's step is thousands of kernels of microseconds
each, so launching them one by one leaves a large GPU idle most of the time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from streamtse.chunking import Chunking
from streamtse.model.batch import Batch, Terms

Forward = Callable[[Batch, Chunking], tuple[Tensor, Terms]]


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: Batch
    terms: Terms
    gradients: tuple[Tensor | None, ...]


class CapturedGradients:
    """Runs the forward and backward passes, with one graph for each shape of step."""

    def __init__(self, forward: Forward, weights: list[nn.Parameter]) -> None:
        self._forward, self._weights = forward, [x for x in weights if x.requires_grad]
        self._captures: dict[tuple, _Capture] = {}
        # The graphs share their memory, as each step's results are used before the next runs.
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, batch: Batch, chunking: Chunking) -> Terms:
        """Set each weight's `grad` for a batch on the host, and return the loss's terms."""
        key = (chunking, *(x.shape for x in batch))
        if key not in self._captures:
            self._captures[key] = self._capture(batch.to(self._weights[0].device), chunking)
        capture = self._captures[key]
        for buffer, x in zip(capture.batch, batch, strict=True):
            buffer.copy_(x, non_blocking=True)
        capture.graph.replay()
        for weight, gradient in zip(self._weights, capture.gradients, strict=True):
            weight.grad = gradient
        return {name: x.clone() for name, x in capture.terms.items()}

    def _capture(self, batch: Batch, chunking: Chunking) -> _Capture:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._run(batch, chunking)  # libraries set themselves up, which cannot be captured
        graph = torch.cuda.CUDAGraph()
        # The loader's thread pins memory meanwhile, which the default mode would take for an error.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            results = self._run(batch, chunking)
        return _Capture(graph, batch, *results)

    def _run(self, batch: Batch, chunking: Chunking) -> tuple[Terms, tuple[Tensor | None, ...]]:
        loss, terms = self._forward(batch, chunking)
        gradients = torch.autograd.grad(loss, self._weights, allow_unused=True)
        # Clipping scales them in place, so no two may share memory, as those of a sum's terms do.
        own = torch.contiguous_format
        return terms, tuple(x if x is None else x.clone(memory_format=own) for x in gradients)
