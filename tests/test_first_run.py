"""The graphs that ship in the package: they need no PyTorch, no network and no writable disk."""

import os
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import soundfile
from namespaces import needs_namespaces, run_offline
from serving import PCM, call, hear_out
from shell_examples import commands_on, our_arguments
from support import HER_VOICE, MAN, ROOT, WOMAN, assert_refused, cli, export, relative_error

from streamtse import Extractor, SettingError
from streamtse.evaluation.signal_measures import si_sdr
from streamtse.export.parity.compare import compare
from streamtse.export.parity.source import source_model
from streamtse.starter import DEMO_RECORDINGS, STARTER_BUNDLE

FILES = DEMO_RECORDINGS / "mixture.ogg", "--reference", DEMO_RECORDINGS / "woman-reference.ogg"
STALE = "Run `make starter-graphs`."
WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "onnx_ir", "safetensors", "scipy", "numba"]))
import streamtse
assert "/site/" in streamtse.__file__
"""
MAIN = WITHOUT_TORCH + "from streamtse.cli.main import main; main()"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A wheel, unpacked as pip would."""
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT, check=True)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")
    return folder / "site"


@pytest.fixture
def installed(site, in_tmp_path, monkeypatch):
    """Make child processes import the wheel, and give them no home."""
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setenv("PYTHONSAFEPATH", "1")
    monkeypatch.setenv("HOME", os.devnull)
    monkeypatch.delenv("XDG_CACHE_HOME")


def test_the_package_data_is_small_and_holds_the_weights_of_the_graphs_once(site):
    assert sum(x.stat().st_size for x in (site / "streamtse/data").rglob("*.*")) < 25e6
    assert [x.name for x in (site / "streamtse/data/starter").glob("*.bin")] == ["weights.bin"]


@pytest.mark.parametrize("chunk_ms", [80, 160, 560])
def test_the_shipped_graphs_pass_an_exports_check_against_the_checkpoint(chunk_ms):
    backend = Extractor(threads=1, chunk_ms=chunk_ms).backend
    assert backend.manifest.chunk_ms == chunk_ms
    compare(source_model(backend.manifest), backend).require_pass()


def test_the_shipped_graphs_match_a_fresh_export(tmp_path):
    import torch

    result = export("--chunk", 80, "--gpu", "none", "--threads", 1, "-o", tmp_path / "fresh")
    assert (result.exit_code, torch.get_num_threads()) == (0, 1)
    fresh, shipped = Extractor(tmp_path / "fresh", threads=1), Extractor(threads=1, chunk_ms=80)
    for name in ("weights_sha256", "config", "tensors", "graphs", "programs", "codec"):
        assert getattr(shipped.backend.manifest, name) == getattr(fresh.backend.manifest, name), (
            STALE
        )
    # Another release of PyTorch may round a weight the other way, so bytes are not compared.
    outputs = [x.extract(WOMAN + MAN, HER_VOICE) for x in (shipped, fresh)]
    assert relative_error(*outputs) < 0.01, STALE


def test_verify_takes_the_shipped_folder_and_a_count_of_threads():
    assert cli("verify", STARTER_BUNDLE, "--threads", 1).exit_code == 0
    assert_refused(cli("verify", STARTER_BUNDLE, "--threads", 0), "threads is 0")
    assert_refused(export("--threads", 0), "threads is 0")


def test_the_starter_batches_only_when_it_is_to_serve_many_streams(starter):
    many = Extractor(threads=1, max_streams=20)
    assert (starter.backend.manifest.slots, starter.max_streams) == (1, 1_024)
    assert (many.backend.manifest.slots, many.max_streams) == (8, 20)
    np.testing.assert_array_equal(*(x.extract(WOMAN + MAN, HER_VOICE) for x in (starter, many)))


def test_a_chunk_size_that_cannot_be_had_is_refused(bundle, tmp_path):
    with pytest.raises(SettingError, match="80, 160, 560"):
        Extractor(chunk_ms=320)
    with pytest.raises(SettingError, match="export-engines --chunk 80"):
        Extractor(bundle(), chunk_ms=80)
    command = ("extract", *FILES, "-o", tmp_path / "o.wav", "--chunk")
    assert_refused(cli(*command, 100), "multiple of 80")
    assert_refused(cli(*command, 80, "--bundle", bundle()), "80 ms chunks were asked for")


def test_the_readmes_first_examples_run_as_pasted(installed, site, tmp_path):
    (tmp_path / "streamtse").symlink_to(site / "streamtse")  # as in a clone
    command = next(filter(None, map(our_arguments, commands_on(ROOT / "README.md"))))
    program = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    for arguments in ([MAIN, *command], [WITHOUT_TORCH + program]):
        subprocess.run([sys.executable, "-c", *arguments], check=True)
        (output,) = tmp_path.glob("*.wav")
        assert si_sdr(soundfile.read(output)[0], WOMAN) > 3.5
        output.unlink()


@needs_namespaces
def test_a_pipe_works_offline_with_nowhere_to_write(installed, site, tmp_path):
    read_only = f"mount --bind -o ro {site} {site} && mount --bind -o ro {tmp_path} {tmp_path}"
    program = f"""{WITHOUT_TORCH}
import tempfile
from click.testing import CliRunner
from streamtse.cli.main import main
tempfile.tempdir = "{tmp_path}"
print(len(CliRunner().invoke(main, sys.argv[1:], catch_exceptions=False).stdout_bytes))
"""
    printed = run_offline(program, "extract", *FILES, "--chunk", "160", "-o", "-", setup=read_only)
    assert int(printed) == 2 * len(WOMAN)


def test_the_service_starts_from_a_wheel_and_logs_no_audio_or_token(installed, monkeypatch):
    monkeypatch.setenv("STREAMTSE_TOKEN", token := "not-for-the-log-at-all")
    options = ["serve", "--port", "0", "--chunk", "80", "--threads", "1", "--log-level", "debug"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-u", "-c", MAIN, *options], **pipes) as server:
        try:
            server.stdout.readline()
            with call(re.search(r"http\S+", server.stdout.readline())[0], token=token) as line:
                line.send(PCM)
                line.send('{"type": "flush"}')
                audio, messages, _ = hear_out(line)
        finally:
            server.terminate()
        log = server.stdout.read()
    assert (len(audio), len(messages)) == (len(PCM), 32 + 1)
    steps = [line.split()[5] for line in log.splitlines()]
    assert (steps, token in log) == (["opened", "started", "received", "ended"], False)
