"""The PyTorch model: its masks, its cached steps and its level."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import MIXTURE, REFERENCE, rms, tiny_model

from streamtse import SettingError
from streamtse.chunking import Chunking
from streamtse.export.parity.compare import compare
from streamtse.model.cache.layout import Layout
from streamtse.model.codecs.level import limit, matching_gain
from streamtse.model.families import steps_for
from streamtse.model.layers.sampling import sample
from streamtse.model.layers.stack import StackConfig
from streamtse.runtime.backends.pytorch.backend import TorchBackend

CONVOLVING = StackConfig(16, 2, 32, 2, conv_kernel=4)
STARTER_LIKE = {
    "codec": "envelope",
    "voice_vector": True,
    "reference_heads": 2,
    "selm": CONVOLVING,
    "arlm": CONVOLVING,
}


@given(
    block=st.integers(1, 4),
    blocks=st.integers(1, 3),
    chunks=st.integers(1, 7),
    length=st.integers(1, 3),
    causal=st.booleans(),
)
def test_a_query_sees_the_prefix_and_kept_chunks_as_one_sequence(
    block, blocks, chunks, length, causal
):
    layout = Layout(block, blocks, 3, causal)
    positions = layout.positions(chunks * block, "cpu")
    mask = layout.attention_mask(positions, positions, torch.tensor([length]), 0)
    for query in range(chunks * block):
        chunk = query // block
        end = query + 1 if causal else (chunk + 1) * block
        kept = [*range(3 - length, 3), *range(3 + max(chunk - blocks + 1, 0) * block, 3 + end)]
        assert (mask.additive[0, 0, query] == 0).nonzero()[:, 0].tolist() == kept
        distances = [layout.distances[i] for i in mask.distance[0, 0, query, kept]]
        assert distances == [kept.index(3 + query) - i for i in range(len(kept))]


@pytest.mark.parametrize(
    ("chunk_ms", "context", "changes"),
    [
        (80, 0.3, {}),
        (160, 0.5, {"history": "none"}),
        (400, 0.4, {}),
        (800, 2.0, STARTER_LIKE),
        (80, 0.3, STARTER_LIKE),
    ],
)
def test_cached_steps_equal_the_whole_sequence(chunk_ms, context, changes, monkeypatch):
    # Run far enough that the chunk counter wraps around too.
    monkeypatch.setattr("streamtse.export.parity.compare.CHUNKS_AFTER_WRAP", 8)
    model = tiny_model(**changes)
    backend = TorchBackend(steps_for(model, Chunking(chunk_ms, context)))
    compare(model, backend, (MIXTURE, REFERENCE[:20_000])).require_pass()


def run_slots(steps, references, chunks, active):
    """Drive the steps with one slot for each reference. Return each slot's active chunks."""
    state = steps.zeros(len(references))
    state |= {"reference": references, "reference_frames": torch.tensor([70] * len(references))}
    for name, start in steps.enroll(state).items():
        state.setdefault(name, start.clone())[tuple(map(slice, start.shape))] = start
    state["top_k"] += 1
    outputs = []
    for state["samples"], state["active"] in zip(chunks, active, strict=True):
        for graph in steps.programs()["next"]:
            state |= getattr(steps, graph)(state)
        outputs.append(state["output"])
    return [torch.stack(outputs)[active[:, slot] > 0, slot] for slot in range(len(references))]


@pytest.mark.parametrize("changes", [{}, STARTER_LIKE])
@torch.inference_mode()
def test_slots_are_independent_and_may_skip_chunks(changes):
    steps = steps_for(tiny_model(**changes), Chunking(160, 0.4))
    generator = torch.Generator().manual_seed(0)
    references = torch.randn(2, 94 * 256, generator=generator)
    chunks = torch.randn(8, 2, 2560, generator=generator)
    active = torch.tensor([[1, 1, 1, 0, 0, 1, 1, 1], [0, 1, 0, 1, 1, 1, 0, 1]]).T
    for slot, together in enumerate(run_slots(steps, references, chunks, active)):
        own = chunks[active[:, slot] > 0, slot, None]
        (alone,) = run_slots(steps, references[slot, None], own, torch.ones(len(own), 1).long())
        torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)


@torch.inference_mode()
def test_padding_of_a_reference_is_masked():
    model = tiny_model(**STARTER_LIKE)
    features = torch.randn(1, 94, 128, generator=torch.Generator().manual_seed(0))
    padded, bare = (model.enroll(x, torch.tensor([60])) for x in (features, features[:, -60:]))
    torch.testing.assert_close(padded.speaker["voice"], bare.speaker["voice"])
    for stack in ("selm", "arlm"):
        found, expected = (getattr(x, stack).layers[-1][1][:, :, -61:] for x in (padded, bare))
        torch.testing.assert_close(found, expected)


@torch.inference_mode()
def test_full_history_runs_in_pytorch_only():
    chunking = Chunking(160, 1)
    latents = torch.randn(1, 16, 16, generator=torch.Generator().manual_seed(0))
    mixture = torch.tensor(MIXTURE[None, : 4 * 2560])
    one, full = (
        tiny_model(history=h).codec.decode(latents, mixture, chunking) for h in ("one", "full")
    )
    second_border = 2 * 2560 - 256
    assert torch.equal(one[:, :second_border], full[:, :second_border])
    assert not torch.allclose(one[:, second_border:], full[:, second_border:], atol=1e-4)
    with pytest.raises(SettingError, match="full history"):
        steps_for(tiny_model(history="full"), chunking)


class Tone(torch.nn.Module):
    """A decoder whose every call is a smooth wave in another phase: the worst case for clicks."""

    phase = 0.0

    def forward(self, latents):
        self.phase += 2.0
        return torch.sin(torch.arange(latents.shape[1] * 640) * 0.02 + self.phase)[None]


@pytest.mark.parametrize("history", ["none", "one"])
def test_windows_join_without_a_click(history):
    model = tiny_model(history=history)
    model.codec.decoder = Tone()
    output = model.codec.decode(torch.zeros(1, 40, 16), torch.ones(1, 25_600), Chunking(160, 1))[0]
    assert rms(output.numpy()) > 0.5
    assert output.diff().abs().max() < 3 * 0.02 * output.abs().max()


@torch.inference_mode()
def test_envelope_codec_rebuilds_the_mixture_through_an_open_filter():
    model = tiny_model(**STARTER_LIKE)
    model.codec.to_filter.bias.fill_(30)
    mixture = torch.tensor(MIXTURE[None, :8960])
    output = model.codec.decode(torch.zeros(1, 35, 16), mixture, Chunking(560, 1))
    torch.testing.assert_close(output[:, :-256], mixture[:, :-256], atol=1e-6, rtol=0)


@given(seed=st.integers(0, 999))
def test_no_hop_is_louder_than_the_mixture(seed):
    random = np.random.default_rng(seed)
    decoded, mixture = torch.tensor(
        random.normal(size=(2, 1, 9, 256)) * random.random((2, 1, 9, 1))
    )
    limited = limit(decoded.flatten(1), mixture.flatten(1)).view_as(decoded)
    assert (limited.norm(dim=2) <= mixture.norm(dim=2) * (1 + 1e-9)).all()


def test_gain_recovers_the_level_of_a_lone_voice():
    before, now = torch.tensor(MIXTURE[None, :10_240]).split(5120, 1)
    loudness = torch.tensor([[rms(before.numpy())]])
    assert matching_gain(now * 30, now, before * 30, loudness).item() == pytest.approx(1 / 30)
    # A louder second voice pulls the gain up less when the history says otherwise.
    with_history = matching_gain(now * 30, now * 2, before * 30, loudness)
    assert 1 / 30 < with_history < matching_gain(now * 30, now * 2, None, loudness)


@given(gain_db=st.floats(-20, 20))
def test_features_do_not_depend_on_gain(gain_db):
    model, samples = (
        tiny_model(),
        torch.tensor(np.roll(MIXTURE, -np.abs(MIXTURE).argmax())[None, :8960]),
    )
    louder = model.log_mel(samples * 10 ** (gain_db / 20))
    torch.testing.assert_close(louder, model.log_mel(samples), atol=0.01, rtol=0)


def test_silence_is_the_quietest_feature():
    assert tiny_model().log_mel(torch.zeros(1, 2560)).unique().tolist() == pytest.approx([-80])


@pytest.mark.parametrize(
    ("top_k", "shares"),
    [(1, [0, 1, 0, 0]), (2, [0, 4 / 7, 0, 3 / 7]), (3, [0, 4 / 9, 2 / 9, 3 / 9])],
)
def test_sampling_follows_the_renormalised_top_k(top_k, shares):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(1, 1001, 4)
    tokens = sample(logits, torch.linspace(0, 1, 1001)[None], torch.tensor([top_k]), 3)
    assert (tokens[0].bincount(minlength=4) / 1001).tolist() == pytest.approx(shares, abs=2e-3)
