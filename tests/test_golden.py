"""Imports upstream's tiny checkpoints, and compares our outputs with upstream's own."""

import csv

import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F
from support import SHARED, cli, needs_shared, watching

from streamtse import Extractor
from streamtse.model.checkpoints import upstream
from streamtse.model.checkpoints.files import load_model
from streamtse.model.families import ALL_PRESETS

pytestmark = needs_shared("upstream")
FOLDER = SHARED / "upstream"
FILES = {
    "--checkpoint": "lauratse.pth",
    "--config": "lauratse.yaml",
    "--codec-checkpoint": "codec.pth",
    "--codec-config": "codec.yaml",
}


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    path = tmp_path_factory.mktemp("golden") / "golden.safetensors"
    options = [x for option, name in FILES.items() for x in (option, FOLDER / "tiny" / name)]
    assert cli("import", "lauratse", *options, "-o", path).exit_code == 0
    return path


@pytest.fixture(scope="module")
def model(imported):
    return load_model(str(imported)).requires_grad_(False)


@pytest.fixture(scope="module")
def golden():
    return {name: torch.tensor(x)[None] for name, x in np.load(FOLDER / "expected.npz").items()}


def assert_matches(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("signal", ["mix", "ref"])
def test_mel_filters_and_encoder(model, golden, signal):
    samples, expected = golden[f"{signal}_wav"], golden[f"{signal}_mel"]
    centred = F.pad(samples, (256, 256))[:, : (expected.shape[1] + 1) * 256]
    assert_matches(model.log_mel(centred), expected, 1e-3)
    assert_matches(model.encode(samples), golden[f"{signal}_encoded"])


def test_language_model_and_refiner(model, golden):
    audio = golden["mix_wav"], golden["ref_wav"]
    logits = model(*audio, golden["forced_tokens"]).logits
    assert_matches(logits, golden["forced_logits"][:, :-1, :, :1024])
    assert_matches(model(*audio, golden["greedy_tokens"]).latents, golden["refined_latents"])


def test_the_bundle_as_published_gives_upstreams_output(imported, bundle, golden, tmp_path):
    folder = bundle(imported, None, "fp32")
    for name in ("mix", "ref"):
        soundfile.write(tmp_path / f"{name}.wav", golden[f"{name}_wav"][0], 16_000, "FLOAT")
    files = [tmp_path / "mix.wav", "--reference", tmp_path / "ref.wav", "-o", tmp_path / "o.wav"]
    result = cli("extract", *files, "--bundle", folder, "--as-published", "--top-k", 1)
    assert result.exit_code == 0, result.output
    output = torch.tensor(soundfile.read(tmp_path / "o.wav", dtype="float32")[0])
    assert_matches(output[None], golden["waveform_normalized"])

    generated, backend = [], Extractor(folder, threads=1).backend
    watched = Extractor.from_backend(watching(backend, "arlm", "spoken", generated))
    watched.extract_as_published(golden["mix_wav"][0], golden["ref_wav"][0], top_k=1)
    np.testing.assert_array_equal(generated, [golden["greedy_tokens"]])

    workspace = backend.workspace(["codec_segment"])
    for frames in (1, 2, 3):
        workspace.resize(frames=frames)
        workspace.write("latents", golden["refined_latents"][:, :frames].numpy())
        workspace.run(["codec_segment"])
        assert_matches(torch.tensor(workspace.read("decoded")), golden[f"decode_first_{frames}"])


@pytest.mark.parametrize("frames", [1, 2, 3, None])
def test_codec_decoder(model, golden, frames):
    expected = golden[f"decode_first_{frames}" if frames else "waveform"]
    assert_matches(model.codec.decoder(golden["refined_latents"][:, :frames]), expected)


def test_codec_encoder_and_codebooks(model, golden):
    latents = model.codec.encoder(golden["mix_wav"])
    assert_matches(latents, golden["codec_latents"])
    assert torch.equal(model.codebooks.quantise(latents), golden["codec_codes"])
    assert_matches(model.codebooks(golden["codec_codes"]), golden["codec_quantized"])


def test_the_full_size_presets_account_for_every_released_key(monkeypatch, tmp_path):
    files = {"lauratse": {}, "codec": {}}
    with (FOLDER / "keys-full-size.tsv").open() as table:
        for row in csv.DictReader(table, delimiter="\t"):
            shape = [int(size) for size in row["shape"].split("x") if size.isdigit()]
            files[row["checkpoint"]][row["key"]] = torch.zeros(()).expand(shape)
    for name, tensors in files.items():
        torch.save(tensors, tmp_path / name)
    monkeypatch.setattr(upstream, "_read_config", lambda _: ALL_PRESETS["lauratse"])
    paths = upstream.UpstreamFiles(tmp_path / "lauratse", None, tmp_path / "codec", None)
    assert upstream.import_lauratse(paths, "startse").config == ALL_PRESETS["paper"]
