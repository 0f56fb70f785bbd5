"""Outputs are whole or absent, users' files survive, and a run that is ended leaves nothing."""

import io
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import soundfile
from click.testing import CliRunner
from recordings import encoded
from support import MIXTURE, REFERENCE, VOICE, assert_refused, bench, cli, export

from streamtse import AudioError, SettingError
from streamtse.audio import audio_writer, read_model_rate
from streamtse.cli.main import main
from streamtse.export import bundle as exporter
from streamtse.io import encoding
from streamtse.io.files import check_outputs, save_json
from streamtse.runtime.manifest import read_manifest

PCM = (MIXTURE * 32_768).astype("<i2").tobytes()
LIVE = ["-", "--rate", "16000", "-o", "live.wav"]


@pytest.fixture
def extract(bundle, in_tmp_path):
    """The command's arguments, in a folder that holds a mixture and a reference."""
    soundfile.write("mix.wav", MIXTURE, 16_000)
    soundfile.write("ref.wav", REFERENCE, 16_000, "FLOAT")
    return ["extract", "--reference", "ref.wav", "--bundle", str(bundle()), "--threads", "1"]


def names():
    return {path.name for path in Path().iterdir()}


def wait_for(condition):
    for _ in range(1_200):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("The other process never got there.")


def recording(arguments):
    """Start a live recording, and wait until it has written its first chunk."""
    child = subprocess.Popen([sys.executable, "-m", "streamtse", *arguments], stdin=subprocess.PIPE)
    child.stdin.write(PCM[:40_000])
    child.stdin.flush()
    wait_for(lambda: any(x.stat().st_size > 9_000 for x in Path().glob(".streamtse-*/*/live.wav")))
    return child


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_keeps_a_live_recording_whose_source_goes_on(extract, tiny, number):
    with recording([*extract, *LIVE]) as child:
        child.stdin.write(PCM[40_000:])
        child.stdin.flush()
        child.send_signal(number)
        child.send_signal(signal.SIGHUP)
        assert child.wait(60) == 0
    expected = tiny.extract(np.frombuffer(PCM, "<i2"), VOICE)
    np.testing.assert_allclose(soundfile.read("live.wav", dtype="int16")[0], expected, atol=1)
    assert names() == {"mix.wav", "ref.wav", "live.wav"}


def test_the_next_run_removes_a_killed_runs_folder_but_not_a_live_one(extract):
    Path(".streamtse-notes").mkdir()
    again = [sys.executable, "-m", "streamtse", *extract, "mix.wav", "-o", "out.wav"]
    with recording([*extract, *LIVE]) as child:
        subprocess.run(again, check=True)
        child.kill()
    assert len([*Path().glob(".streamtse-*/*/live.wav")]) == 1
    subprocess.run(again, check=True)
    assert names() == {"mix.wav", "ref.wav", "out.wav", ".streamtse-notes"}


WORKER = """
import os, pathlib, time
from streamtse.io.files import staged
from streamtse.isolation import isolated

def work():
    with staged(pathlib.Path("bundle")) as draft:
        draft.with_name(f"{os.getpid()}.pid").touch()
        time.sleep(600)

if __name__ == "__main__":
    isolated("the export", work)
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_worker_tidies_up_and_ends_with_its_parent(in_tmp_path, number):
    Path("parent.py").write_text(WORKER)
    with subprocess.Popen([sys.executable, "parent.py"]) as parent:
        wait_for(lambda: any(Path().rglob("*.pid")))
        worker = psutil.Process(int(next(Path().rglob("*.pid")).stem))
        parent.send_signal(number)

    def has_ended():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(has_ended)
    assert names() == {"parent.py"}


@pytest.mark.parametrize(
    ("kind", "words"), [("webm", "WebM"), ("mp3", "MP3"), ("m4a", "M4A"), ("aac", "AAC")]
)
def test_an_encoded_file_on_standard_input_is_named(extract, kind, words):
    assert_refused(CliRunner().invoke(main, [*extract, *LIVE], encoded(MIXTURE, kind)), words)
    assert "live.wav" not in names()


def test_an_untagged_mp3_is_told_from_pcm_that_starts_like_one(extract):
    soundfile.write(mp3 := io.BytesIO(), MIXTURE, 16_000, format="MP3")
    assert_refused(CliRunner().invoke(main, [*extract, *LIVE], mp3.getvalue()), "MP3")
    assert CliRunner().invoke(main, [*extract, *LIVE], mp3.getvalue()[:4] + PCM).exit_code == 0
    assert soundfile.info("live.wav").frames == len(MIXTURE) + 2


@pytest.mark.parametrize("ending", [".wav", ".flac", ".ogg", ".opus", ".mp3"])
def test_a_disk_that_fills_at_the_last_byte_keeps_the_old_file(tmp_path, ending):
    resource, path = pytest.importorskip("resource"), tmp_path / f"out{ending}"
    with audio_writer(path, 16_000) as write:
        write(MIXTURE)
    old, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(old) - 1, limits[1]))
    try:
        with pytest.raises(AudioError, match="Free some"), audio_writer(path, 16_000) as write:
            write(MIXTURE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_bytes(), [*tmp_path.iterdir()]) == (old, [path])


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
def test_a_wav_too_large_for_its_header_becomes_rf64(tmp_path, monkeypatch, subtype):
    monkeypatch.setattr(encoding, "MOVED_BYTES", 9_999)
    paths = {tmp_path / "plain.wav": encoding.MAX_WAV_BYTES, tmp_path / "large.wav": 99_999}
    for path, limit in paths.items():
        monkeypatch.setattr(encoding, "MAX_WAV_BYTES", limit)
        with audio_writer(path, 16_000, subtype) as write:
            write(MIXTURE[1:])
    assert [soundfile.info(path).format for path in paths] == ["WAV", "RF64"]
    np.testing.assert_array_equal(*(soundfile.read(path)[0] for path in paths))
    np.testing.assert_array_equal(*map(read_model_rate, paths))


def test_a_replaced_file_keeps_its_permissions(extract):
    for name in ("out.wav", "a.voice"):
        Path(name).touch(0o600)
    os.utime("out.wav", (0, 0))
    assert cli(*extract, "mix.wav", "-o", "out.wav").exit_code == 0
    VOICE.save("a.voice")
    for status in map(os.stat, ("out.wav", "a.voice")):
        assert (stat.S_IMODE(status.st_mode), status.st_mtime > 0) == (0o600, True)


def test_a_named_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "results.json")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        save_json([1], path)
        assert (json.load(reader), path.is_fifo()) == ([1], True)


def test_no_command_writes_over_an_input(extract, bundle):
    shutil.copytree(bundle(), "bundle")
    os.link("mix.wav", "linked.wav")
    for name in ("r.png", "m.safetensors"):
        Path(name).write_text("mine")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    for result in (
        cli(*extract, "mix.wav", "-o", "linked.wav"),
        cli(*extract, "-", "--rate", 16_000, "-o", "ref.wav"),
        bench("--compare", "r.png", "--plot", "r.png"),
        bench("--bundle", "bundle", "--json", "bundle/manifest.json"),
        bench("--model", "m.safetensors", "--json", "m.safetensors"),
        cli("bench-width", "--model", "m.safetensors", "--json", "m.safetensors"),
        cli("import", "lauratse", "--checkpoint", "m.safetensors", "-o", "m.safetensors"),
    ):
        assert_refused(result, "is one of the inputs")
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


def test_two_outputs_never_share_a_file(in_tmp_path):
    with pytest.raises(SettingError, match="two outputs"):
        check_outputs(["a.png", None, Path("a.png").resolve()], [])


def test_an_export_never_takes_another_manifest_for_a_bundles(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format_version": 1, "files": ["a.wav"]}')
    (tmp_path / "a.wav").write_text("mine")
    assert_refused(export("--model", "tiny-random", "-o", tmp_path), "a.wav")
    assert (tmp_path / "a.wav").read_text() == "mine"


@pytest.mark.parametrize("saved_during", ["calibrate", "_write_graphs", None])
def test_an_export_keeps_files_saved_meanwhile_and_the_folders_permissions(
    bundle, tmp_path, monkeypatch, saved_during
):
    folder = shutil.copytree(bundle(), tmp_path / "bundle")
    folder.chmod(0o700)

    def write_graphs(*arguments):
        shutil.copytree(bundle(), arguments[-1], dirs_exist_ok=True)
        return read_manifest(arguments[-1])

    monkeypatch.setattr(exporter, "_write_graphs", write_graphs)
    if saved_during:
        step, save = getattr(exporter, saved_during), (folder / "notes.txt").write_text
        monkeypatch.setattr(exporter, saved_during, lambda *x: save("mine") and step(*x))
    result = export("--model", "tiny-random", "--precision", "fp32", "--gpu", "none", "-o", folder)
    if saved_during:
        assert_refused(result, "notes.txt")
        assert (folder / "notes.txt").read_text() == "mine"
    assert (result.exit_code == 0, read_manifest(folder).model) == (not saved_during, "tiny-random")
    assert (stat.S_IMODE(folder.stat().st_mode), [*tmp_path.iterdir()]) == (0o700, [folder])
