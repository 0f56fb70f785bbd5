"""Our modules, loaded with upstream's tiny checkpoints, against upstream's outputs."""

import csv

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import upstream
from support import SHARED, needs_shared

from streamtse.model.checkpoint import random_model
from streamtse.model.config import PRESETS, ModelConfig, StackConfig
from streamtse.model.layout import Layout
from streamtse.model.sequence import Prefix, WholeSequence
from streamtse.model.startse import StarTSE

pytestmark = needs_shared("upstream")
FOLDER = SHARED / "upstream"
CONFIG = ModelConfig(
    StackConfig(16, 2, 40, 2), StackConfig(24, 3, 36, 2), StackConfig(20, 2, 28, 2),
    dimension=8, codec_width=2, codebooks=4,
)  # fmt: skip


def our_state(lauratse, codec):
    parts = {name: upstream.stack_state(lauratse, name) for name in upstream.STACKS}
    parts |= {f"codec.{h}": upstream.seanet_state(codec, h) for h in ("encoder", "decoder")}
    return {
        "task": lauratse["lm_embedding.weight"][1],
        "separator": lauratse["lm_embedding.weight"][2],
        "codebooks.entries": lauratse["quantizer_codebook.embed"],
        **{f"{part}.{key}": x for part, state in parts.items() for key, x in state.items()},
    }


@pytest.fixture(scope="module")
def lauratse():
    return upstream.load(FOLDER / "tiny/lauratse.pth")


@pytest.fixture(scope="module")
def model(lauratse):
    model = random_model(CONFIG).requires_grad_(False)
    model.load_state_dict(our_state(lauratse, upstream.load(FOLDER / "tiny/codec.pth")))
    return model


@pytest.fixture(scope="module")
def golden():
    return {name: torch.tensor(x)[None] for name, x in np.load(FOLDER / "expected.npz").items()}


def assert_matches(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def seeing_all(x):
    return WholeSequence(Layout(x.shape[1], causal=False), x)


def context(model, golden):
    return torch.cat([golden["ref_encoded"], model.separator[None, None], golden["mix_encoded"]], 1)


@pytest.mark.parametrize("signal", ["mix", "ref"])
def test_mel_filters_and_encoder(model, golden, signal):
    samples, expected = golden[f"{signal}_wav"], golden[f"{signal}_mel"]
    centred = F.pad(samples, (256, 256))[:, : (expected.shape[1] + 1) * 256]
    db = model.features.mel_db(model.features.spectrum(centred))
    assert_matches(model.features.relative(db, db.max()[None, None]), expected, 1e-3)
    assert_matches(model.encoder(expected, seeing_all(expected)), golden[f"{signal}_encoded"])


def test_language_model_behind_a_prefix(model, golden, lauratse):
    prompt = torch.cat([lauratse["lm_embedding.weight"][None, :1], context(model, golden)], 1)
    memory = seeing_all(prompt)
    model.selm(prompt, memory)
    prefix = Prefix(memory.layers, torch.tensor([prompt.shape[1]]))
    x = torch.cat([model.task[None, None], model.codebooks(golden["forced_tokens"])], 1)
    logits = model.selm(x, WholeSequence(Layout(x.shape[1]), x, prefix))
    assert_matches(logits, golden["forced_logits"].flatten(2))
    assert_matches(model.token_logits(logits), golden["forced_logits"][..., :1024])


def test_refiner(model, golden):
    x = model.arlm_block(context(model, golden), golden["greedy_tokens"])
    keep = slice(-golden["greedy_tokens"].shape[1], None)
    assert_matches(model.arlm(x, seeing_all(x), keep), golden["refined_latents"])


@pytest.mark.parametrize("frames", [1, 2, 3, None])
def test_codec_decoder(model, golden, frames):
    expected = golden[f"decode_first_{frames}" if frames else "waveform"]
    assert_matches(model.codec.decoder(golden["refined_latents"][:, :frames]), expected)


def test_codec_encoder_and_codebooks(model, golden):
    latents = model.codec.encoder(golden["mix_wav"])
    assert_matches(latents, golden["codec_latents"])
    assert torch.equal(model.codebooks.quantise(latents), golden["codec_codes"])
    assert_matches(model.codebooks(golden["codec_codes"]), golden["codec_quantized"])


def test_paper_preset_has_the_released_shapes():
    files = {"lauratse": {}, "codec": {}}
    with (FOLDER / "keys-full-size.tsv").open() as table:
        for row in csv.DictReader(table, delimiter="\t"):
            shape = [int(size) for size in row["shape"].split("x") if size.isdigit()]
            files[row["checkpoint"]][row["key"]] = torch.empty(shape, device="meta")
    with torch.device("meta"):
        ours = StarTSE(PRESETS["paper"]).state_dict()
    assert {k: x.shape for k, x in ours.items()} == {
        k: x.shape for k, x in our_state(**files).items()
    }
