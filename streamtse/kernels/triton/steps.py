"""Puts the Triton kernels in place of a model's stacks and codec, within its cached steps.

The kernels update KV caches, convolution histories and tokens in place, so the steps then return
fewer updates.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from streamtse.chunking import CODEC_HOP
from streamtse.kernels.triton.launcher import Launcher, State
from streamtse.kernels.triton.rotary import rotary_pass
from streamtse.kernels.triton.seanet import SeanetKernels
from streamtse.kernels.triton.stack import Place, StackKernels
from streamtse.model.base import Model
from streamtse.model.cache.ring import Ring, RingPass, Tensors
from streamtse.model.codecs.mimi.past import Past
from streamtse.model.codecs.mimi.transformer import Transformer
from streamtse.model.layers.stack import EVERY, Stack
from streamtse.model.segment_steps import SegmentSteps
from streamtse.model.startse.network import SELM_PADDING
from streamtse.model.startse.steps import StarSteps
from streamtse.model.steps import Steps


class KernelStack(nn.Module):
    """A `Stack` whose passes over a ring run as kernels. Others, such as enrolment, do not."""

    def __init__(self, name: str, stack: Stack, kernels: StackKernels, launch: Launcher) -> None:
        super().__init__()
        self.name, self.stack, self.kernels, self.launch = name, stack, kernels, launch

    def forward(self, x: Tensor, memory: Any, keep: slice = EVERY) -> Tensor:
        """Map [slots, positions, inputs] to FP32 outputs [slots, kept, outputs] at `keep`."""
        if not isinstance(memory, RingPass):
            return self.stack(x, memory, keep)
        window, state = memory.attention_window, memory.state
        assert isinstance(window.padding, int)
        fixed = Place(padding=window.padding, bidirectional=window.bidirectional)
        frame, prefix_length = (
            value if isinstance(value, Tensor) else None
            for value in (window.offset, window.prefix_length)
        )
        if isinstance(window.offset, int):
            fixed = fixed._replace(offset=window.offset)

        def run(x: Tensor, chunk: Tensor, frame: Tensor, length: Tensor) -> Tensor:
            place = fixed._replace(
                chunk=chunk, frame=frame, prefix_length=length, active=state["active"]
            )
            return self.kernels.outputs(x, state, place, keep)

        shape = x.shape[0], len(range(x.shape[1])[keep]), self.kernels.output_width
        inputs: Any = x, window.chunk, frame, prefix_length
        return self.launch.stand_in(self.name, run, inputs, shape)


class KernelSeanet(nn.Module):
    """A `SeanetDecoder` that runs as kernels."""

    def __init__(self, name: str, kernels: SeanetKernels, launch: Launcher) -> None:
        super().__init__()
        self.name, self.kernels, self.launch = name, kernels, launch

    def forward(self, latents: Tensor) -> Tensor:
        """Decode latents [slots, frames, dimension] to [slots, samples]."""
        shape = latents.shape[0], latents.shape[1] * CODEC_HOP
        return self.launch.stand_in(self.name, self.kernels.decode, [latents], shape)


@torch.no_grad()
def use_kernels(steps: Steps, source: Model, parts: Collection[str], launch: Launcher) -> None:
    """Make `steps`, which are those of `source` in mixed precision, run these parts as kernels."""
    model = steps.model
    for name in parts:
        module: Any = model.get_submodule(name)
        if isinstance(module, Stack):
            model.set_submodule(name, _kernel_stack(steps, name, module, launch))
        elif isinstance(module, Transformer):
            vars(module)["cached"] = partial(_rotary_layers, name, module, launch)
        else:
            decoder: Any = source.get_submodule(name)
            seanet = SeanetKernels(decoder, model.device, launch)
            model.set_submodule(name, KernelSeanet(name, seanet, launch))


def _kernel_stack(steps: Steps, name: str, module: Stack, launch: Launcher) -> KernelStack:
    """Replace a stack, and with it the steps in which it generates tokens."""
    # One model's steps may hold another's.
    own_name = name.rpartition(".")[2]
    candidates = (x for x in steps.modules() if isinstance(x, Steps))
    steps = next(x for x in candidates if getattr(x.model, own_name, None) is module)
    ring = next(x for x in _rings(steps) if x.name == own_name)
    stack = KernelStack(name, module, StackKernels(module, ring, launch), launch)
    if isinstance(steps, SegmentSteps):
        vars(steps)[f"{name}_step"] = partial(_segment_step, stack)
    elif isinstance(steps, StarSteps) and own_name == "selm":
        vars(steps)["selm_prefill"] = partial(_selm_prefill, steps, stack)
        vars(steps)["selm_step"] = partial(_selm_step, steps, stack)
    else:
        return stack
    stack.kernels.set_vocabulary(steps.model.vocabularies()[own_name], steps.model.config.top_k)
    return stack


def _rings(module: nn.Module) -> Iterator[Ring]:
    for child in module.children():
        if isinstance(child, Ring):
            yield child
        elif not isinstance(child, Steps | Model):
            yield from _rings(child)


def _rotary_layers(
    name: str,
    transformer: Transformer,
    launch: Launcher,
    x: Tensor,
    chunk: Tensor,
    rotation: Tensor,
    past: Past,
) -> Tensor:
    run = partial(rotary_pass, transformer, launch, past.state)
    return launch.stand_in(name, run, [x.float(), chunk, rotation], tuple(x.shape))


def _selm_place(state: State) -> Place:
    return Place(
        chunk=state["position"],
        prefix_length=state["prefix_length"],
        active=state["active"],
        padding=SELM_PADDING,
    )


def _selm_prefill(steps: StarSteps, selm: KernelStack, state: State) -> Tensors:
    def run(prompt: Tensor) -> Tensor:
        return selm.kernels.prefill(prompt, state, _selm_place(state), state["logits"])

    prompt = steps.model.selm_prompt(state["last_tokens"], state["context"])
    return {"logits": _logits(selm, run, prompt)}


def _selm_step(steps: StarSteps, selm: KernelStack, state: State) -> Tensors:
    def run(frame: Tensor) -> Tensor:
        place = _selm_place(state)._replace(frame=frame, offset=steps.chunking.mel_frames + 1)
        return selm.kernels.step(state, place, state["logits"])

    return {"logits": _logits(selm, run, state["frame"])}


def _segment_step(stack: KernelStack, state: State) -> Tensors:
    name = "logits" if stack.name == "selm" else f"{stack.name}_logits"

    def run(frame: Tensor) -> Tensor:
        place = Place(frame=frame, length=state["length"], offset=-1)
        return stack.kernels.step(state, place, state[name], state.get("may_end"))

    return {name: _logits(stack, run, state["frame"])}


def _logits(stack: KernelStack, run: Callable[..., Tensor], x: Tensor) -> Tensor:
    shape = x.shape[0], 1, *stack.kernels.vocabulary
    return stack.launch.stand_in(stack.name, run, [x], shape)
