"""Runs the Triton kernels in Triton's interpreter against PyTorch, and compiles them for GPUs."""

import dataclasses
import re
import subprocess

import numpy as np
import pytest
import torch
import triton
from hypothesis import given
from hypothesis import strategies as st
from support import LAURA, MIXTURE, REFERENCE, relative_error, tiny_model

from streamtse import Extractor, Voice
from streamtse.calibration.audit import quantisable_layers
from streamtse.calibration.plan import Plan
from streamtse.chunking import Chunking, Offline
from streamtse.export.kernel_graphs import Recorder
from streamtse.kernels.triton import sequence
from streamtse.kernels.triton.compiler import write_cubins
from streamtse.kernels.triton.launcher import Launcher, Tuning
from streamtse.kernels.triton.seanet import SeanetKernels
from streamtse.kernels.triton.small_operators import fuse_small_operators
from streamtse.model.checkpoints.files import load_model, random_model
from streamtse.model.families import steps_for
from streamtse.model.layers.sampling import sample
from streamtse.model.layers.stack import StackConfig
from streamtse.model.startse.config import PRESETS
from streamtse.runtime.backends.observed import ObservedBackend
from streamtse.runtime.backends.pytorch.loading import backend_for, manifest_for
from streamtse.runtime.kernel_specs import GpuKernels
from streamtse.runtime.loops.chunk_loop import starting_state

CPU = torch.device("cpu")
# The interpreter's time goes by the thread block, so these are few. Attention still has two parts,
# of several tiles each.
FEW_BLOCKS = Tuning(
    busy_blocks=1,
    attention_blocks=6,
    step_blocks=6,
    keys=16,
    step_keys=8,
    merge_columns=32,
    lstm_units=32,
)
interpreted = pytest.mark.skipif(
    not triton.knobs.runtime.interpret, reason="the GPU tests cover this here"
)


def in_fp16(model, chunking, slots, launcher):
    plan = Plan(formats=dict.fromkeys(quantisable_layers(model), "fp16"))
    return backend_for(model, manifest_for(model, chunking, plan, slots), CPU, launcher)


def in_fp32(model, chunking, slots=1):
    return backend_for(model, manifest_for(model, chunking, Plan(), slots), CPU)


def sharpened(model):
    """Sharp attention, so that one wrong key or distance shows."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight *= 3 if name.endswith(("query_key_value.weight", "position.weight")) else 1
    return model


@interpreted
@pytest.mark.parametrize("schedule", [[[0]] * 5, [[0, 2], [2], [0, 1, 2]]], ids=["one", "batch"])
def test_stacks_match_pytorch_with_idle_slots_and_as_the_ring_wraps(schedule):
    sizes = {  # few of which are powers of two
        "encoder": StackConfig(20, 1, 24, 1, conv_kernel=4),
        "selm": StackConfig(36, 3, 50, 1, conv_kernel=3 * (len(schedule[0]) > 1)),
        "arlm": StackConfig(24, 2, 24, 1),
    }
    model = tiny_model(**sizes, codebook_size=27, top_k=3, codec="envelope", prefix_seconds=0.2)
    model, chunking, slots = sharpened(model), Chunking(80, 0.16), max(schedule[-1]) + 1
    backends = in_fp16(model, chunking, slots, Launcher("sm90", FEW_BLOCKS))
    backends = backends, in_fp32(model, chunking, slots)
    manifest, random = backends[0].manifest, np.random.default_rng(0)
    assert manifest.kernel_parts == ["encoder", "selm", "arlm"]
    ours, theirs = workspaces = [x.workspace(manifest.stream_graphs) for x in backends]
    for backend, workspace in zip(backends, workspaces, strict=True):
        for slot in range(slots):  # the first voice fills the prefix, and the others do not
            for name, values in starting_state(backend, REFERENCE[: 4000 >> slot]).items():
                workspace.write(name, values, slot)
    outputs = {"encoder": "context", "selm_prefill": "logits", "selm_step": "logits"}
    for active in schedule:
        for slot in range(slots):
            start = random.integers(len(MIXTURE) - chunking.samples)
            for workspace in workspaces:
                workspace.write("samples", MIXTURE[None, start : start + chunking.samples], slot)
                workspace.write("active", np.array([slot in active]), slot)
        for graph, output in (outputs | {"arlm": "latents"}).items():
            for workspace in workspaces:
                workspace.run([graph], range(slots))
            for slot in active:
                assert relative_error(ours.read(output, slot), theirs.read(output, slot)) < 5e-3
                theirs.write("tokens", ours.read("tokens", slot), slot)


@interpreted
@pytest.mark.parametrize("family", ["lauratse", "gentse"])
def test_a_step_after_a_prefill_of_any_length_matches_pytorch(family):
    if family == "gentse":
        pytest.importorskip("transformers")
        model = sharpened(load_model("gentse-tiny-random"))
    else:
        model = sharpened(tiny_model(**LAURA, selm=StackConfig(24, 2, 24, 1)))
    tuning = dataclasses.replace(FEW_BLOCKS, step_keys=1024)
    chunking, found = Offline(1.0), []

    def observe(graph, workspace, run):
        run()
        if graph.endswith("_step"):
            found.append(workspace.read(*backend.manifest.graphs[graph].outputs).ravel())

    for backend in (
        in_fp16(model, chunking, 1, Launcher("sm90", tuning)),
        in_fp32(model, chunking),
    ):
        extractor = Extractor.from_backend(ObservedBackend(backend, observe))
        extractor.extract(MIXTURE[: 4 * model.codec_spec.hop], Voice(REFERENCE), top_k=1)
    assert len(found) >= 6
    assert relative_error(*np.split(np.concatenate(found), 2)) < 5e-3


@interpreted
@pytest.mark.parametrize(("slots", "frames"), [(1, 2), (3, 1)])
def test_seanet_matches_pytorch(slots, frames):
    decoder = tiny_model().codec.decoder.requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for norm in (x for x in decoder.modules() if isinstance(x, torch.nn.GroupNorm)):
        norm.weight.uniform_(0.5, 1.5, generator=generator)
        norm.bias.uniform_(-0.5, 0.5, generator=generator)
    latents = torch.randn(slots, frames, 16, generator=generator)
    found = SeanetKernels(decoder, CPU, Launcher("sm90", FEW_BLOCKS)).decode(latents)
    assert relative_error(found.numpy(), decoder(latents).numpy()) < 5e-3


@interpreted
@given(seed=st.integers(0, 999), history=st.booleans(), quietest_db=st.integers(-200, 0))
def test_the_level_kernels_match_pytorch(seed, history, quietest_db):
    ours, theirs = tiny_model(), tiny_model()
    fuse_small_operators(steps_for(ours, Chunking(80, 0.16)), Launcher("sm90"))
    generator = torch.Generator().manual_seed(seed)

    def noise(hops):
        gains = 10 ** (torch.rand(2, hops, 1, generator=generator) * quietest_db / 20)
        return (gains * torch.randn(2, hops, 256, generator=generator)).flatten(1)

    window, mixture, before = noise(5 + 5 * history), noise(6), torch.tensor([[0.0], [40.0]])
    results = [
        [
            *model.features(model.features.spectrum(mixture), before),
            *model.codec.level(window, mixture, before / 100),
        ]
        for model in (ours, theirs)
    ]
    for found, expected in zip(*results, strict=True):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5 * expected.abs().max())


@interpreted
@given(st.integers(0, 999), st.integers(1, 5), st.integers(0, 3), st.booleans())
def test_the_sampling_kernel_draws_what_pytorch_draws(seed, top_k, frame, may_end):
    generator = torch.Generator().manual_seed(seed)
    scores, uniform = torch.randn(2, 28, generator=generator), torch.rand(4, 2, generator=generator)
    scores[:, 27] += 2  # the end token
    tokens, top_k, counter = torch.full((4, 2), -1), torch.tensor([top_k]), torch.tensor([frame])
    expected, logits = tokens.clone(), torch.zeros(2, 27)
    expected[frame] = sample(scores[None, :, : 27 + may_end], uniform[None, frame], top_k, 5)[0]
    arguments = scores, logits, uniform, top_k, torch.tensor([int(may_end)]), tokens, counter
    sequence.sample[1,](*arguments, False, 4, 2, 2, 27, 28, 32, 8, 0)
    assert torch.equal(tokens, expected)
    assert torch.equal(logits, scores[:, :27])
    assert counter == frame + 1


class Planner(Recorder):
    """Lists the launches of each graph that is run."""

    stand_in = Launcher.stand_in

    def empty(self, like, *shape, dtype=torch.float32):
        return torch.zeros(shape, dtype=dtype)


@pytest.fixture(scope="module")
def paper():
    return random_model(PRESETS["paper"])


def planned(model, gpu, slots=1):
    """Each graph's launches, as the kernels' sources."""
    backend = in_fp16(model, Chunking(560, 15), slots, planner := Planner(gpu))
    workspace, launches = backend.workspace(backend.manifest.stream_graphs), {}
    for graph in backend.manifest.stream_graphs:
        workspace.run([graph], range(slots))
        launches[graph] = [source for source, _, _ in planner.launches]
        planner.launches.clear()
    return launches


@pytest.mark.parametrize(("gpu", "shared_kb"), [("sm70", 96), ("sm89", 99), ("sm90", 227)])
def test_full_size_kernels_are_few_and_compile_with_no_spills(paper, gpu, shared_kb, tmp_path):
    launches = planned(paper, gpu)
    counts = {graph: len(sources) for graph, sources in launches.items()}
    expected = {"encoder": 40, "selm_prefill": 64, "selm_step": 43, "arlm": 39, "codec": 82}
    assert counts == expected | {"codec_first": 54}
    # One size of each kernel, as all of them would take minutes.
    sources = {f"{x['function']}.cubin": x for sources in launches.values() for x in sources}
    for cubin, facts in write_cubins(GpuKernels("", {}, sources), gpu, tmp_path).compiled.items():
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / cubin]
        assert re.search(r"STACK:0 .*LOCAL:0 ", subprocess.check_output(command, text=True)), cubin
        assert f"sm_{gpu[2:]}".encode() in (tmp_path / cubin).read_bytes()
        assert facts["parameters"] == sum(x != "constexpr" for x in sources[cubin]["types"]) + 2
        assert facts["shared_bytes"] <= shared_kb * 1024
        assert facts["early"] == (gpu == "sm90")
