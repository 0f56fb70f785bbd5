"""`streamtse extract` with a `--reference` for each person."""

import shutil
from pathlib import Path

import pytest
import soundfile
from support import MAN, WOMAN, assert_refused, cli

from streamtse.evaluation.signal_measures import si_sdr
from streamtse.starter import DEMO_RECORDINGS

PEOPLE = ("--reference", "ann.ogg", "--reference", "bob.ogg")


@pytest.fixture(autouse=True)
def files(in_tmp_path):
    Path("calls").mkdir()
    soundfile.write("calls/monday.flac", WOMAN + MAN, 16_000)
    shutil.copy(DEMO_RECORDINGS / "woman-reference.ogg", "ann.ogg")
    shutil.copy(DEMO_RECORDINGS / "man-reference.ogg", "bob.ogg")


@pytest.mark.parametrize("source", ["calls/monday.flac", "calls"])
def test_each_person_gets_a_file(source):
    assert "2 written" in cli("extract", source, *PEOPLE, "-o", "out").stdout
    for name, clean in (("ann", WOMAN), ("bob", MAN)):
        assert si_sdr(soundfile.read(f"out/monday__{name}.flac")[0], clean) > 3.5
    assert "2 already done" in cli("extract", source, *PEOPLE, "-o", "out").stdout


def test_references_of_one_name_get_different_files_and_a_bad_one_costs_only_its_own():
    shutil.copy("bob.ogg", "ANN.oga")
    Path("bob.ogg").write_text("not audio")
    result = cli("extract", "calls/monday.flac", *PEOPLE, "--reference", "ANN.oga", "-o", "out")
    assert (result.exit_code, "bob.ogg" in result.stderr) == (1, True)
    assert len({path.read_bytes() for path in Path("out").glob("*.flac")}) == 2


@pytest.mark.parametrize(
    ("source", "output", "cause"),
    [
        ("calls", "out.wav", "Name a folder"),
        ("gone.wav", "out", "no file"),
        ("a.csv", "out", "row"),
    ],
)
def test_what_cannot_be_shared_out_is_refused(source, output, cause):
    assert_refused(cli("extract", source, *PEOPLE, "-o", output), cause)
    assert not Path(output).exists()
