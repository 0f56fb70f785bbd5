"""Each way to train moves its own objective the right way."""

import pytest
import torch
from support import export, tiny_model
from training import TAPES

from streamtse import Extractor, Voice
from streamtse.chunking import Chunking
from streamtse.export.parity.recording import record
from streamtse.model import families
from streamtse.model.checkpoints.files import load_model, save_checkpoint
from streamtse.model.layers.stack import StackConfig
from streamtse.runtime.loops.chunk_loop import pad_reference
from streamtse.train.corpus import Corpus
from streamtse.train.filter_objective import FilterObjective
from streamtse.train.mixing import Mixer
from streamtse.train.recipe import Preference, Shares
from streamtse.train.token_objectives import (
    Clustering,
    DirectPreference,
    FrozenConditioning,
    TeacherForcing,
)
from streamtse.train.waveform_losses import waveform_terms

CORPUS = Corpus(TAPES, {})
CHUNKING = Chunking(240, 2)
BATCH = Mixer(CORPUS, (0, 5), None).batch(0, 4, 2 * CHUNKING.samples, 63)
FAMILIES = {"startse": tiny_model, "gentse": lambda: load_model("gentse-tiny-random")}


def overfit(objective, steps, batch=BATCH, rate=1e-2):
    """Return the first step's terms and the last's."""
    learning = [x for x in objective.parameters() if x.requires_grad]
    optimiser, history = torch.optim.Adam(learning, rate), []
    for _ in range(steps):
        torch.manual_seed(0)
        loss, terms = objective(batch, CHUNKING)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        history.append(terms)
    return history[0], history[-1]


def fitted(model):
    TeacherForcing(model, {}).begin(CORPUS, [BATCH], from_scratch=True)
    return model


@torch.no_grad()
def adapt(model, batch=BATCH):
    return families.FAMILIES[model.config.family].adapter(model, batch, CHUNKING)


def test_each_of_the_starters_terms_falls():
    model = tiny_model(
        codec="envelope", voice_vector=True, codec_width=32, mel_unit_db=20.0, refiner_width=2
    )
    shares = Shares(**dict.fromkeys(Shares.model_fields, 0.3))
    batch = Mixer(CORPUS, (-5, 5), shares).batch(0, 4, 2 * CHUNKING.samples, 63)
    objective = FilterObjective(model, {}, len(TAPES))
    objective.begin(CORPUS, [batch], from_scratch=True)
    first, last = overfit(objective, 25, batch)
    assert [name for name in first if last[name] >= first[name]] == []


@torch.no_grad()
def test_training_and_inference_compute_the_same_transforms():
    codec, latents = tiny_model(codec="envelope").codec, torch.ones(4, 30, 16)
    outputs = (codec.train(mode).decode(latents, BATCH.mixture, CHUNKING) for mode in (True, False))
    torch.testing.assert_close(*outputs, atol=1e-5, rtol=0)


def test_deleting_the_target_costs_more_than_leaking_a_stranger():
    speech, silence = BATCH.target, torch.zeros_like(BATCH.target)

    def cost(wrong, right):
        found, best = (waveform_terms(x, right, speech)["distortion"] for x in (wrong, right))
        return found - best

    assert cost(0.01 * speech, speech) > 2 * cost(speech, silence) > 0


def test_a_generative_model_overfits_and_its_bundle_gives_the_same_tokens(tmp_path):
    model = tiny_model(mel_centre_db=-40.0, mel_unit_db=20.0, selm=StackConfig(64, 2, 64, 2))
    voices = [Voice(TAPES[name]).samples[-94 * 256 :] for name in TAPES]
    references, frames = zip(*(pad_reference(x, 94 * 256) for x in voices), strict=True)
    reference = torch.stack([*map(torch.tensor, references)])
    batch = BATCH._replace(reference=reference, reference_frames=torch.tensor(frames))
    first, last = overfit(TeacherForcing(fitted(model), {}), 70, batch, 5e-3)
    assert last["regression"] < first["regression"] / 2
    save_checkpoint(model, tmp_path / "model.safetensors")
    export(
        "--model",
        tmp_path / "model.safetensors",
        "--chunk",
        240,
        "--precision",
        "fp32",
        "--gpu",
        "none",
        "-o",
        tmp_path / "bundle",
    )
    backend, wanted = Extractor(tmp_path / "bundle").backend, adapt(model, batch).tokens["selm"]
    assert len(wanted.unique()) > 16
    for mixture, tape, tokens in zip(batch.mixture, TAPES.values(), wanted, strict=True):
        assert record(backend, mixture.numpy(), tape)["tokens"][0].tolist() == tokens.tolist()


def test_k_means_lowers_the_distortion_in_both_of_its_parts():
    objective = Clustering(FAMILIES["gentse"](), {})
    unfitted = objective(BATCH, CHUNKING)[0]
    objective.begin(CORPUS, [BATCH], from_scratch=False)
    assert objective(BATCH, CHUNKING)[0] < unfitted / 2
    first, last = overfit(objective, 10, Mixer(CORPUS, (0, 5), None).batch(1, 4, 7_680, 63))
    assert last["distortion"] < first["distortion"]


@pytest.mark.parametrize("family", FAMILIES)
def test_flc_teaches_a_model_to_recover_from_its_own_mistakes(family):
    model = fitted(FAMILIES[family]())
    first, taught = overfit(TeacherForcing(model, {}), 4)
    assert taught["nll"] < first["nll"]
    forced = TeacherForcing(model, {})(BATCH, CHUNKING)[1]
    objective = FrozenConditioning(model, {})
    before = {name: x.clone() for name, x in objective.frozen.state_dict().items()}
    first, last = overfit(objective, 6)
    assert last["nll"] < forced["nll"] < first["nll"]
    torch.testing.assert_close(objective.frozen.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("sign", [1, -1])
def test_dpo_moves_towards_what_its_scorer_likes(family, sign, monkeypatch):
    model = fitted(FAMILIES[family]())
    adapted = adapt(model)
    # With tokens for sound, the scorer's taste can be read off the model's distribution.
    monkeypatch.setattr(type(adapted), "audio", lambda _, __, tokens: tokens.float())

    @torch.no_grad()
    def expected_token():
        logits = adapt(model).logits(model, adapted.tokens)[adapted.LAST_STACK]
        return (logits.softmax(-1) @ torch.arange(logits.shape[-1]).float()).mean()

    before = expected_token()
    first, last = overfit(DirectPreference(model, {}, Preference(), lambda x: sign * x.mean()), 5)
    assert first["margin"] == pytest.approx(0, abs=1e-4)
    assert last["margin"] > 0 and last["preference"] < first["preference"]
    assert sign * (expected_token() - before) > 0
