"""`streamtse extract` on files as people save them."""

import numpy as np
import pytest
import soundfile
import soxr
from support import MIXTURE, REFERENCE, VOICE, assert_refused, cli

from streamtse import AudioError
from streamtse.audio import audio_writer, read_model_rate


@pytest.fixture
def extract(bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("mix.wav", MIXTURE, 16_000, "FLOAT")
    soundfile.write("ref.wav", REFERENCE, 16_000, "FLOAT")

    def run(mixture="mix.wav", reference="ref.wav", output="out.wav", folder=None):
        options = ["--reference", reference, "-o", output, "--threads", 1]
        return cli("extract", mixture, *options, "--bundle", folder or bundle())

    return run


def test_the_command_equals_the_api(extract, tiny):
    assert extract().exit_code == 0
    expected = tiny.extract(MIXTURE, VOICE)
    np.testing.assert_array_equal(soundfile.read("out.wav", dtype="float32")[0], expected)


@pytest.mark.parametrize(
    ("name", "rate", "channels", "output"),
    [
        ("a b.WAV", 44_100, 2, "new folder/out.FLAC"),
        ("a.flac", 8_000, 1, "out.ogg"),
        ("a.mp3", 48_000, 2, "out.mp3"),
        ("a.ogg", 22_050, 6, "out.wav"),
    ],
)
def test_any_file_comes_back_at_its_own_rate_and_length(extract, name, rate, channels, output):
    samples = soxr.resample(MIXTURE[:40_000], 16_000, rate)
    soundfile.write(name, np.tile(samples[:, None], channels), rate)
    assert extract(name, name, output).exit_code == 0
    info = soundfile.info(output)
    assert (info.samplerate, info.channels, info.frames) == (rate, 1, len(samples))


def test_a_file_that_does_not_state_its_length_can_be_a_reference(extract, tmp_path):
    soundfile.write("piped.flac", REFERENCE, 16_000)
    data = bytearray((tmp_path / "piped.flac").read_bytes())
    data[22:26] = bytes(4)
    (tmp_path / "piped.flac").write_bytes(data)
    assert extract("piped.flac", "piped.flac").exit_code == 0


def test_vorbis_takes_long_blocks_and_refuses_the_rates_that_crash_it(tmp_path):
    with audio_writer(tmp_path / "a.ogg", 192_000) as write:
        write(np.zeros(2_600_000, np.float32))
    assert soundfile.info(tmp_path / "a.ogg").frames == 2_600_000
    with pytest.raises(AudioError, match="384000 Hz"), audio_writer(tmp_path / "b.ogg", 384_000):
        pass


def test_an_mp3_read_in_blocks_equals_one_read_whole(tmp_path):
    soundfile.write(tmp_path / "a.mp3", MIXTURE, 16_000)
    whole = soundfile.read(tmp_path / "a.mp3", dtype="float32")[0]
    np.testing.assert_allclose(read_model_rate(tmp_path / "a.mp3"), whole, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"mixture": "gone.wav"}, ["no file gone.wav"]),
        ({"reference": "gone.wav"}, ["no file gone.wav"]),
        ({"mixture": "text.wav"}, ["Cannot decode text.wav"]),
        ({"mixture": "text.raw"}, ["Cannot decode text.raw"]),
        ({"mixture": "cut.flac"}, ["Cannot decode cut.flac"]),
        ({"mixture": "empty.wav"}, ["no samples"]),
        ({"mixture": "late-nan.wav"}, ["NaN"]),
        ({"reference": "silent.wav"}, ["silent"]),
        ({"reference": "short.wav"}, ["0.25 s long"]),
        ({"output": "out.txt"}, [".wav"]),
        ({"output": "mix.wav"}, ["one of the inputs"]),
        ({"output": "mix.wav/out.wav"}, ["mix.wav"]),
        ({"mixture": "cd.wav", "output": "out.opus"}, ["44100 Hz"]),
        ({"folder": "gone"}, ["not a bundle"]),
    ],
    ids=str,
)
def test_bad_input_gets_one_line_and_changes_no_file(extract, tmp_path, arguments, words):
    for name in ("text.wav", "text.raw", "out.wav"):
        (tmp_path / name).write_text("not audio")
    soundfile.write("cut.flac", MIXTURE, 16_000)
    (tmp_path / "cut.flac").write_bytes((tmp_path / "cut.flac").read_bytes()[:60_000])
    soundfile.write("empty.wav", np.zeros(0), 16_000)
    soundfile.write("late-nan.wav", np.append(MIXTURE, np.nan), 16_000, "FLOAT")
    soundfile.write("silent.wav", np.zeros(48_000), 16_000)
    soundfile.write("short.wav", REFERENCE[:4_000], 16_000)
    soundfile.write("cd.wav", MIXTURE, 44_100)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert_refused(extract(**arguments), *words)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
