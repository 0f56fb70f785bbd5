"""Puts the Triton kernels in place of a model's stacks and codec, within its cached steps."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from streamtse.kernels.triton.launcher import Launcher
from streamtse.kernels.triton.seanet import SeanetKernels
from streamtse.kernels.triton.stack import Place, StackKernels, State
from streamtse.model.base import Model
from streamtse.model.cache.ring import Ring, RingPass, Tensors
from streamtse.model.layers.stack import EVERY, Stack
from streamtse.model.startse.network import SELM_PADDING
from streamtse.model.startse.steps import StarSteps
from streamtse.model.steps import Steps


class KernelStack(nn.Module):
    """A `Stack` whose cached passes run as kernels. Enrolment has no cache, and stays PyTorch's."""

    def __init__(self, stack: Stack, kernels: StackKernels) -> None:
        super().__init__()
        self.stack, self.kernels = stack, kernels

    def forward(self, x: Tensor, memory: Any, keep: slice = EVERY) -> Tensor:
        if not isinstance(memory, RingPass):
            return self.stack(x, memory, keep)
        window = memory.attention_window
        assert isinstance(window.offset, int)
        assert isinstance(window.padding, int)
        place = ring_place(memory.state, window.layout.prefix)._replace(
            offset=window.offset, padding=window.padding, bidirectional=window.bidirectional
        )
        return self.kernels.outputs(x, memory.state, place, keep)


def ring_place(state: State, prefix: int) -> Place:
    """Return the start of the current chunk's block, in a ring that follows `prefix` positions."""
    length = state["prefix_length"] if prefix else None
    return Place(chunk=state["position"], prefix_length=length, active=state["active"])


@torch.no_grad()
def use_kernels(steps: Steps, source: Model, parts: Collection[str], launch: Launcher) -> None:
    """Make `steps`, which is `source` in mixed precision, run the named modules as kernels.

    The kernels update the KV caches, convolution histories and tokens in place.
    """
    model = steps.model
    rings = {ring.name: ring for ring in steps.children() if isinstance(ring, Ring)}
    for name in parts:
        module: Any = model.get_submodule(name)
        if not isinstance(module, Stack):
            decoder: Any = source.get_submodule(name)
            model.set_submodule(name, SeanetKernels(decoder, model.device, launch))
            continue
        kernels = StackKernels(module, rings[name], launch)
        model.set_submodule(name, KernelStack(module, kernels))
        if isinstance(steps, StarSteps) and name == "selm":
            classes = torch.arange(source.selm.output.out_features, device=model.device)
            rows = model.token_logits(classes).flatten()
            kernels.set_vocabulary(model.vocabularies()[name], rows, model.config.top_k)
            vars(steps)["selm_prefill"] = partial(_selm_prefill, steps, kernels)
            vars(steps)["selm_step"] = partial(_selm_step, steps, kernels)


def _selm_place(steps: StarSteps, state: State) -> Place:
    return ring_place(state, steps.selm_ring.layout.prefix)._replace(padding=SELM_PADDING)


def _selm_prefill(steps: StarSteps, kernels: StackKernels, state: State) -> Tensors:
    prompt = steps.model.selm_prompt(state["last_tokens"], state["context"])
    state["frame"].zero_()
    kernels.prefill(prompt, state, _selm_place(steps, state), state["logits"])
    return {}


def _selm_step(steps: StarSteps, kernels: StackKernels, state: State) -> Tensors:
    place = _selm_place(steps, state)
    place = place._replace(frame=state["frame"], offset=steps.chunking.mel_frames + 1)
    kernels.step(state, place, state["logits"])
    return {}
