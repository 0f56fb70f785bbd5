"""The shipped weights, through the default bundle, as a new user meets them."""

import json

import numpy as np
import pytest
import soundfile
import soxr
from support import HER_VOICE, MAN, SHARED, WOMAN, cli, needs_shared, rms

from streamtse import Voice
from streamtse.audio import read_model_rate
from streamtse.evaluation.conditions import down_a_phone_line
from streamtse.evaluation.signal_measures import frames_lost, si_sdr
from streamtse.model.checkpoints.files import load_model
from streamtse.model.families import ALL_PRESETS
from streamtse.starter import DEMO_RECORDINGS, STARTER_CHECKPOINT

REFERENCE = DEMO_RECORDINGS / "woman-reference.ogg"


def test_the_weights_are_small_and_of_the_preset():
    assert STARTER_CHECKPOINT.stat().st_size <= 6e6
    assert load_model("starter").config == ALL_PRESETS["starter"]


@needs_shared("speech")
def test_real_speech_improves_both_ways_and_int8_costs_little(starter_bundle, bundle, tmp_path):
    cli(
        "evaluate",
        SHARED / "speech/eval/mixtures.csv",
        "--bundle",
        starter_bundle,
        "--bundle",
        bundle("starter"),
        "--measure",
        "none",
        "--count",
        12,
        "--threads",
        1,
        "--json",
        tmp_path / "scores.json",
    )
    _, narrow, exact = json.loads((tmp_path / "scores.json").read_text())["systems"]
    for side in ("as listed", "SNR negated"):
        gains = [x["scores"][side]["SI-SDR improvement, dB"]["value"] for x in (narrow, exact)]
        assert gains[0] >= 3.5
        assert gains[0] == pytest.approx(gains[1], abs=0.2)


def test_the_demo_extracts_each_voice_without_exporting_again(starter, tmp_path):
    result = cli("demo", "-o", tmp_path)
    assert (result.exit_code, result.stderr) == (0, "")
    for name, clean in (("woman", WOMAN), ("man", MAN)):
        assert si_sdr(soundfile.read(tmp_path / f"{name}-extracted.wav")[0], clean) > 3.5
    assert (tmp_path / "spectrograms.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("rate", [22_050, 48_000])
def test_another_rate_gives_the_same_aligned_result(starter, rate):
    expected = starter.extract(WOMAN + MAN, HER_VOICE)
    found = starter.extract(soxr.resample(WOMAN + MAN, 16_000, rate), HER_VOICE, rate)
    assert si_sdr(soxr.resample(found, rate, 16_000)[: len(expected) - 1], expected[:-1]) > 20


def test_chunk_borders_are_as_smooth_as_the_rest(starter):
    output = starter.extract(np.tile(WOMAN + MAN, 8), HER_VOICE)
    steps = np.diff(output)[: len(output) // 8960 * 8960].reshape(-1, 8960)
    for border in (8960 - 256 - 1, 8960 - 1):
        assert rms(steps[:, border]) < 1.5 * rms(steps[:, border - 40 : border])


def test_a_long_stream_is_as_good_at_its_end(starter):
    length = len(WOMAN) // 8960 * 8960
    laps = starter.extract(np.tile((WOMAN + MAN)[:length], 10), HER_VOICE).reshape(10, -1)
    assert si_sdr(laps[8], WOMAN[:length]) == pytest.approx(
        si_sdr(laps[1], WOMAN[:length]), abs=0.1
    )


# Strict, so that weights which mend it must also drop the mark, and its line on the starter's card.
KNOWN_FAULT = pytest.mark.xfail(strict=True, reason="the shipped weights lose 9% of this caller")


@pytest.mark.parametrize("name", ["woman", pytest.param("man", marks=KNOWN_FAULT)])
def test_a_caller_is_kept_whatever_their_reference_was_recorded_on(starter, name):
    call = down_a_phone_line({"woman": WOMAN, "man": MAN}[name])
    output = starter.extract(call, Voice.load(DEMO_RECORDINGS / f"{name}-reference.ogg"))
    assert frames_lost(output, call) <= 0.03


@needs_shared("speech")
def test_a_real_caller_comes_back_from_a_mulaw_file(starter, tmp_path):
    speaker = SHARED / "speech/eval/84"
    call = down_a_phone_line(read_model_rate(speaker / "121123/84-121123-0020.flac"))
    soundfile.write(tmp_path / "call.wav", soxr.resample(call, 16_000, 8_000), 8_000, "ULAW")
    reference = speaker / "121550/84-121550-0009.flac"
    result = cli(
        "extract", tmp_path / "call.wav", "--reference", reference, "-o", tmp_path / "o.wav"
    )
    assert (result.exit_code, result.stderr) == (0, "")
    assert frames_lost(read_model_rate(tmp_path / "o.wav"), call) <= 0.03


def test_silence_stays_silent(starter):
    assert not starter.extract(np.zeros(30_000), HER_VOICE).any()
