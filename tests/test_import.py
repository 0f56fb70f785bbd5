"""`streamtse import lauratse`: faulty files, the download and the warm start."""

import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub.constants
import pytest
import soundfile
import torch
from support import MIXTURE, SHARED, assert_refused, cli, export, needs_shared

from streamtse.model.checkpoints import hub, upstream
from streamtse.model.checkpoints.files import load_model, weights_hash
from streamtse.runtime.manifest import read_manifest

pytestmark = needs_shared("upstream")
OPTIONS = [
    *("--checkpoint", "lauratse.pth", "--config", "lauratse.yaml"),
    *("--codec-checkpoint", "codec.pth", "--codec-config", "codec.yaml"),
]
QUERY = "codec_lm.encoder.encoders.1.self_attn.linear_q.weight"
UPSAMPLE = "decoder.model.3.convtr.convtr.bias"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in (SHARED / "upstream/tiny").iterdir():
        shutil.copyfile(path, path.name)


def run_import(*options):
    return cli("import", "lauratse", *OPTIONS, *options)


def with_tensors(name, change):
    def rewrite():
        change(tensors := upstream._Tensors(Path(name))._tensors)
        torch.save(tensors, name)

    return rewrite


def with_text(name, old, new):
    return lambda: Path(name).write_text(Path(name).read_text().replace(old, new, 1))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("trapped",)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (with_tensors("lauratse.pth", lambda x: x.pop(QUERY)), ["no tensor", QUERY]),
        (with_tensors("codec.pth", lambda x: x.pop(UPSAMPLE)), ["codec.pth", UPSAMPLE]),
        (with_tensors("lauratse.pth", lambda x: x.update(more=x[QUERY])), ["extra tensor, more"]),
        (with_tensors("codec.pth", lambda x: x.update(more=x[UPSAMPLE])), ["extra tensor, more"]),
        (with_tensors("lauratse.pth", lambda x: x[QUERY].resize_(3, 24)), [QUERY, "[3, 24]"]),
        (with_tensors("codec.pth", lambda x: x[UPSAMPLE].fill_(torch.nan)), [UPSAMPLE, "NaN"]),
        (with_tensors("codec.pth", lambda x: x["quantizer.rq.model.embed"].neg_()), ["differs"]),
        (with_tensors("lauratse.pth", lambda x: x.update(trap=Trap())), ["asks to run", "mkdir"]),
        (lambda: os.truncate("lauratse.pth", 9999), ["lauratse.pth is damaged"]),
        (lambda: shutil.copyfile("codec.pth", "lauratse.pth"), ["right option"]),
        (lambda: Path("codec.yaml").unlink(), ["no file codec.yaml"]),
        (with_text("codec.yaml", "causal: false", "causal: true"), ["encoder_conf.causal"]),
        (with_text("lauratse.yaml", "layer: 2", "layer: 1"), ["extra tensor", "encoders.1"]),
        (with_text("lauratse.yaml", "head: 3", "head: 5"), ["heads must divide"]),
        (with_text("lauratse.yaml", "att_unit: 24", "att_unit: wide"), ["att_unit"]),
        (with_text("lauratse.yaml", "null", "!!python/object/apply:os.mkdir [trapped]"), ["YAML"]),
    ],
)
def test_a_faulty_file_is_named_and_nothing_in_it_runs(damage, words):
    damage()
    assert_refused(run_import(), *words)
    assert not {"trapped", "lauratse.safetensors"} & {path.name for path in Path().iterdir()}


def test_a_warm_start_has_the_same_weights_and_says_that_it_is_untrained(all_fused):
    assert "non-commercial" in run_import().stdout
    assert "untrained" in run_import("--as", "startse").stdout
    parent, child = (load_model(f"{name}.safetensors") for name in ("lauratse", "startse"))
    assert (parent.untrained, child.untrained, child.config.family) == (False, True, "startse")
    for name, tensor in child.state_dict().items():
        assert torch.equal(tensor, parent.state_dict()[name])
    options = ("--context", 0.5, "--chunk", 160, "--gpu", "none")
    assert export("--model", "startse.safetensors", *options).exit_code == 0
    soundfile.write("a.wav", MIXTURE, 16_000)
    result = cli("extract", "a.wav", "--reference", "a.wav", "-o", "o.wav", "--bundle", "bundle")
    assert result.stderr.startswith("Warning: This model is untrained")


@pytest.fixture
def listing(monkeypatch, tmp_path):
    """A stand-in for the hub. Maps each repository's file names to local files."""
    repositories = {
        hub.MODEL_REPOSITORY: {
            "README.md": "lauratse.yaml",
            "run 7/best.pth": "lauratse.pth",
            "run 7/best_config.yaml": "lauratse.yaml",
        },
        hub.CODEC_REPOSITORY: {"model.pth": "codec.pth", "config.yaml": "codec.yaml"},
    }

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path, body = self.path.partition("?")[0].replace("%20", " "), None
            for repository, names in repositories.items():
                if path == f"/api/models/{repository}/tree/main":
                    rows = [{"type": "file", "path": x, "size": 1, "oid": "0"} for x in names]
                    body = json.dumps(rows).encode()
                elif path.startswith(f"/{repository}/resolve/"):
                    body = (tmp_path / names[path.split("/", 5)[5]]).read_bytes()
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Length", len(body or b""))
            self.send_header("ETag", f'"{hashlib.sha256(body or b"").hexdigest()}"')
            self.send_header("X-Repo-Commit", "a" * 40)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body or b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        files = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        # Not the environment's: one of over 24 days overflows in the client's HTTP library.
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 60)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield repositories
        server.shutdown()


def test_with_no_files_they_are_found_in_the_hubs_listing(listing):
    result = cli("import", "lauratse", "-o", "fetched.safetensors")
    assert (result.exit_code, "CC BY-NC-SA" in result.stdout) == (0, True), result.output
    run_import()
    fetched, given = (load_model(f"{name}.safetensors") for name in ("fetched", "lauratse"))
    assert weights_hash(fetched) == weights_hash(given)


def test_one_command_fetches_imports_and_exports(listing, all_fused):
    result = export("--model", "lauratse", "--chunk", 560, "--gpu", "none")
    assert "non-commercial" in result.stdout
    assert read_manifest(Path("bundle")).config["selm"]["width"] == 24
    listing.clear()
    assert cli("verify", "bundle").exit_code == 0  # from the cache


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda x: x[hub.MODEL_REPOSITORY].update({"b.pt": ""}),
            ["best.pth, b.pt", "--checkpoint"],
        ),
        (lambda x: x[hub.CODEC_REPOSITORY].pop("config.yaml"), ["no .yaml", "--codec-config"]),
        (lambda x: x.clear(), ["Cannot download from Beilong/LauraTSE", "404"]),
    ],
)
def test_a_listing_that_cannot_be_used_names_the_option_to_give(listing, change, words):
    change(listing)
    assert_refused(cli("import", "lauratse"), *words)
