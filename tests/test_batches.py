"""`streamtse extract` on folders and lists."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from recordings import encoded
from support import MIXTURE, REFERENCE, assert_refused, cli

from streamtse import Voice
from streamtse.io.tables import read_table

MIXTURES = {"in/a.wav": MIXTURE[:9_000], "in/deep/a.WAV": MIXTURE[9_000:19_000]}
VOICES = {"refs/a.wav": REFERENCE, "refs/deep/a.wav": MIXTURE}


@pytest.fixture
def extract(bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, samples in (MIXTURES | VOICES).items():
        Path(name).parent.mkdir(exist_ok=True)
        soundfile.write(name, samples, 16_000, "FLOAT")

    def run(source, *options, output="out", **texts):
        for name, text in texts.items():
            Path(name.replace("_", ".")).write_bytes(text.encode())
        return cli("extract", source, *options, "-o", output, "--bundle", bundle(), "--threads", 1)

    return run


def outputs(folder="out"):
    paths = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {str(x.relative_to(folder)): soundfile.read(x, dtype="float32")[0] for x in paths}


def assert_outputs(tiny, expected):
    found = outputs()
    assert found.keys() == expected.keys()
    for name, (mixture, voice) in expected.items():
        wanted = tiny.extract(MIXTURES[mixture], Voice(VOICES[voice]))
        np.testing.assert_array_equal(found[name], wanted)


@pytest.mark.parametrize(("reference", "deep"), [("refs/a.wav", "refs/a.wav"), ("refs", None)])
def test_a_folder_keeps_its_layout(extract, tiny, reference, deep):
    assert extract("in", "--reference", reference).exit_code == 0
    deep = ("in/deep/a.WAV", deep or "refs/deep/a.wav")
    assert_outputs(tiny, {"a.wav": ("in/a.wav", "refs/a.wav"), "deep/a.WAV": deep})


@pytest.mark.parametrize(
    "text",
    [
        "id,mixture,reference\nx,in/a.wav,refs/deep/a.wav\n",
        "\ufeffTest set\r\n\r\nMixture_ID;Mixture_Path; Reference;length;;\r\n;;\r\n"
        'x;in/a.wav ; "refs/deep/a.wav";9000\r\n',
    ],
)
def test_a_table_as_people_save_it(extract, tiny, text):
    assert extract("list.CSV", list_CSV=text).exit_code == 0
    assert_outputs(tiny, {"x.wav": ("in/a.wav", "refs/deep/a.wav")})


def test_two_inputs_never_share_an_output_and_none_leaves_the_folder(extract):
    rows = [f",{m},{v}" for m in MIXTURES for v in VOICES] + ["../x,in/a.wav,refs/a.wav"]
    rows += ["X,in/a.wav,refs/a.wav", "x,in/deep/a.WAV,refs/a.wav"]
    result = extract("l.csv", l_csv="\n".join(["id,mixture,reference", *rows]))
    assert "7 written" in result.stdout
    assert len({name.lower() for name in outputs()}) == 7
    assert len({samples.tobytes() for samples in outputs().values()}) == 4


def test_kaldi_lists_are_paired_by_key_and_their_commands_never_run(extract, tiny):
    result = extract(
        "wav.scp",
        "--reference",
        "ref.scp",
        wav_scp="one in/a.wav\r\n\r\ntwo\tin/deep/a.WAV\nbad touch trapped |\nlone in/a.wav\n",
        ref_scp="two refs/a.wav\nbad refs/a.wav\none refs/deep/a.wav\n",
    )
    assert result.exit_code == 1
    bad, lone = result.stderr.splitlines()
    assert "never run" in bad and "lone is not in ref.scp" in lone
    assert not Path("trapped").exists()
    pairs = {"one.wav": ("in/a.wav", "refs/deep/a.wav"), "two.wav": ("in/deep/a.WAV", "refs/a.wav")}
    assert_outputs(tiny, pairs)


def test_a_bad_file_is_reported_and_a_rerun_does_only_what_is_left(extract):
    def run(*options):
        return extract("in", "--reference", "refs/a.wav", *options, output="in/out")

    Path("in/0.wav").write_text("not audio")
    first = run()
    assert (first.exit_code, "Cannot decode in/0.wav" in first.stderr) == (1, True)
    assert "2 written, 0 already done, 1 failed" in first.stdout
    soundfile.write("in/0.wav", MIXTURE[:999], 16_000)
    assert "1 written, 2 already done, 0 failed" in run().stdout
    os.utime("in/a.wav", (0, 0))
    Path("in/out/0.wav").unlink()
    assert "2 written, 1 already done" in run().stdout
    assert "3 written, 0 already done" in run("--seed", 1).stdout


def test_another_batchs_output_is_never_overwritten(extract):
    extract("in/deep", "--reference", "refs/a.wav")
    before = outputs()
    result = extract("l.csv", l_csv="id,mixture,reference\nb.wav,in/a.wav,refs/a.wav\nc,1,2,3")
    assert "1 written, 0 already done, 1 failed" in result.stdout
    result = extract("l.csv", l_csv="id,mixture,reference\nb,in/deep/a.WAV,refs/a.wav")
    assert "not made from these inputs" in result.stderr
    assert len(outputs()["b.wav"]) == 9_000
    np.testing.assert_array_equal(outputs()["a.WAV"], before["a.WAV"])


def test_a_moved_project_is_still_done_and_a_replaced_output_is_kept(
    extract, tmp_path, monkeypatch
):
    extract("in", "--reference", "refs")
    monkeypatch.chdir(shutil.copytree(tmp_path, tmp_path.with_name(tmp_path.name + " moved")))
    Path("out/a.wav").write_text("my edit")
    assert "0 written, 1 already done, 1 failed" in extract("in", "--reference", "refs").stdout
    assert Path("out/a.wav").read_text() == "my edit"


def test_a_folder_as_it_really_is(extract):
    for name in ("in/.Trash", "elsewhere"):
        shutil.copytree("in/deep", name)
    Path("in/linked").symlink_to(Path("elsewhere").resolve())
    Path("in/loop").symlink_to(Path("in").resolve())
    for name in (os.fsdecode(b"in/caf\xe9.wav"), "in/tune.mid", "in/notes.txt"):
        shutil.copyfile("in/a.wav", name)
    result = extract("in", "--reference", "refs/a.wav")
    assert "4 written, 0 already done, 1 failed" in result.stdout
    assert "tune.mid is not in a format" in result.stderr


def test_formats_that_cannot_be_written_become_wav_files(extract):
    for name in ("in/memo.m4a", "in/a.webm"):
        Path(name).write_bytes(encoded(MIXTURE[:16_000], Path(name).suffix[1:]))
    assert extract("in", "--reference", "refs/a.wav").exit_code == 0
    assert outputs().keys() == {"a.wav", "a.webm.wav", "memo.wav", "deep/a.WAV"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_table_as_excel_saves_it(extract, tiny, encoding, newline):
    shutil.copyfile("in/a.wav", "in/Zoë.wav")
    lines = ["id\tmixture\treference", "café\tin\\Zoë.wav\t.\\refs\\deep\\a.wav", ""]
    Path("list.tsv").write_bytes(newline.join(lines).encode(encoding))
    assert extract("list.tsv").exit_code == 0
    assert_outputs(tiny, {"café.wav": ("in/a.wav", "refs/deep/a.wav")})


def test_a_backslash_is_a_separator_unless_a_file_has_it_in_its_name(extract, tiny):
    shutil.copyfile("in/deep/a.WAV", "in\\a.wav")
    scp = "one in\\a.wav\ntwo in\\deep\\a.WAV"
    assert extract("l.scp", "--reference", "refs/a.wav", l_scp=scp).exit_code == 0
    assert_outputs(tiny, dict.fromkeys(["one.wav", "two.wav"], ("in/deep/a.WAV", "refs/a.wav")))


@given(
    name=st.text("abZ09_éèüßñøåœ€", min_size=1, max_size=12),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    before=st.sampled_from([0, 2_000]),
)
def test_a_name_survives_any_encoding(tmp_path_factory, name, encoding, before):
    path = tmp_path_factory.mktemp("list") / "l.csv"
    path.write_bytes(("mixture\n" + "a.wav\n" * before + f"{name}.wav\n").encode(encoding))
    assert read_table(path, ("mixture",))[-1][1] == {"mixture": f"{name}.wav"}


def test_an_output_that_another_row_reads_is_never_made_again(extract):
    table = "id,mixture,reference\nx,in/a.wav,refs/a.wav\ny,out/x.wav,refs/a.wav"
    assert extract("l.csv", l_csv=table).exit_code == 0
    assert "2 already done" in extract("l.csv").stdout
    before = Path("out/x.wav").read_bytes()
    assert "x.wav is one of the inputs" in extract("l.csv", "--seed", 1).stderr
    assert Path("out/x.wav").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        (["in"], {}, "--reference"),
        (["in", "--reference", "refs", "--reference", "refs/a.wav"], {}, "cannot be paired"),
        (["in", "--reference", "refs", "--bundle", "other"], {}, "--bundle was given 2"),
        (["l.csv"], {"l_csv": "PK\3\4\0\0"}, "not a text file"),
        (["in", "--reference", "refs"], {"output": "in"}, "holds the inputs"),
        (["in", "--reference", "gone.wav"], {}, "no file gone.wav"),
        (["l.csv"], {"l_csv": "mixture\nin/a.wav"}, "names reference"),
        (["l.csv"], {"l_csv": 'mixture,reference,note\n1,2,"loud\n3,4'}, "quotes"),
        (["l.csv"], {"l_csv": "mixture,reference,mixture\n1,2,3"}, "two columns"),
        (["l.scp", "--reference", "refs"], {"l_scp": "a in/a.wav"}, "cannot be paired"),
        (["l.scp", "--reference", "refs/a.wav"], {"l_scp": "\n"}, "is empty"),
    ],
)
def test_a_batch_that_cannot_start_writes_nothing(extract, arguments, options, cause):
    assert_refused(extract(*arguments, **options), cause)
    assert not Path("out").exists()
