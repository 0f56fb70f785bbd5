"""`streamtse evaluate --conditions`, and `extract`'s warning that it kept almost nothing."""

import json
import warnings

import numpy as np
import pytest
import soundfile
from support import HER_VOICE, MAN, WOMAN, assert_refused, cli

from streamtse.batch.muting import warn_if_muted
from streamtse.evaluation.cases import read_cases
from streamtse.evaluation.condition_scores import LEVEL, LOST, OTHERS, OWN, ConditionScores
from streamtse.evaluation.conditions import Scene, conditions
from streamtse.evaluation.meetings import Meetings
from streamtse.evaluation.scoring import IMPROVEMENT, System
from streamtse.evaluation.signal_measures import frames_lost, gain_db

pytestmark = pytest.mark.usefixtures("in_tmp_path")
CONDITIONS = {x.name: x for x in conditions([], [])}


@pytest.fixture(autouse=True)
def lists(tmp_path):
    for name, samples in (("her", WOMAN), ("him", MAN), ("voice", HER_VOICE.samples)):
        soundfile.write(tmp_path / f"{name}.wav", samples[:24_000], 16_000, "FLOAT")
    rows = "her.wav,him.wav,voice.wav,2\n" * 10
    (tmp_path / "list.csv").write_text("target,interferer,reference,snr_db\n" + rows)
    for name in "ab":
        soundfile.write(tmp_path / f"{name}.wav", np.r_[WOMAN[:48_000], MAN[:48_000]], 16_000)
    turns = "".join(f"{name}.wav,her,0,3\n{name}.wav,him,3,6\n" for name in "ab")
    (tmp_path / "turns.csv").write_text("file,speaker,start_s,end_s\n" + turns)


def summaries(scores):
    return scores.as_json()["systems"][0]["conditions"]


def test_a_frame_is_lost_only_if_it_is_speech_and_over_ten_decibels_down():
    target = np.repeat([1, 1, 1, 1, 0.01], 320).astype(np.float32)
    assert frames_lost(target * np.repeat([1, 0.33, 0.3, 2, 0], 320), target) == 0.25


def test_the_worst_tenth_shows_a_silenced_speaker_whom_the_mean_hides(tmp_path):
    gains = iter([1] * 9 + [0])
    scores = ConditionScores([System("flaky", lambda heard, _: heard * next(gains))])
    scores.score_rows(read_cases(tmp_path / "list.csv"), [CONDITIONS["Target alone, clean"]], [])
    found = summaries(scores)["Target alone, clean"][LOST]
    assert found == {"value": 10, "worst_tenth": 100, "trials": 10}
    assert "10.0 [100.0]" in scores.text()


@pytest.mark.parametrize(
    ("name", "ratio_db"), [("Pink noise at 5 dB", 5), ("A distant voice 15 dB down", 15)]
)
def test_a_disturbance_has_its_stated_level(name, ratio_db):
    scene = CONDITIONS[name].scene(Scene(WOMAN, MAN, HER_VOICE.samples), 0)
    assert gain_db(scene.target, scene.other) == pytest.approx(ratio_db, abs=0.1)


def test_a_phone_call_and_its_reference_have_a_phones_band():
    call = CONDITIONS["Two voices, a phone call, enrolled from it"]
    white = np.random.default_rng(0).normal(0, 0.1, 16_000).astype(np.float32)
    scene = call.scene(Scene(white, white, white), 0)
    for samples in (scene.mixture, scene.reference):
        power = np.abs(np.fft.rfft(samples * np.hanning(16_000))) ** 2
        assert max(power[:150].mean(), power[4_200:].mean()) < 1e-3 * power[500:3_000].mean()


def test_meetings_tell_own_turns_from_others(tmp_path):
    def keep_her(heard, _):
        return heard * np.where(np.arange(len(heard)) < 48_000, 1, 0.1)

    scores = ConditionScores([System("keeps her", keep_her)])
    scores.score_meetings(Meetings(tmp_path / "turns.csv"))
    for found in summaries(scores).values():
        assert found[OWN] == pytest.approx({"value": -10, "worst_tenth": -20, "trials": 2})
        assert found[OTHERS] == pytest.approx({"value": -10, "worst_tenth": 0, "trials": 4})


def test_the_command_scores_a_bundle_beside_the_unprocessed_audio(starter_bundle, tmp_path):
    options = ["--count", 1, "--measure", "none", "--meetings", "turns.csv", "--json", "out.json"]
    result = cli("evaluate", "list.csv", "--conditions", "--bundle", starter_bundle, *options)
    systems = json.loads((tmp_path / "out.json").read_text())["systems"]
    unprocessed, starter = (x["conditions"] for x in systems)
    assert all(name in result.stdout for name in CONDITIONS)
    assert unprocessed["Target absent, clean"][LEVEL]["value"] == 0
    assert unprocessed["Two voices, clean"][IMPROVEMENT]["value"] == 0
    assert starter["Two voices, clean"][IMPROVEMENT]["value"] > 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--rooms", "."], "are for --conditions"),
        (["--conditions", "--plot", "a.png"], "Leave out --plot"),
        (["--conditions", "--noise", "nowhere"], "no folder nowhere"),
        (["--conditions", "--meetings", "list.csv"], "no header"),
        (["--json", "list.csv"], "one of the inputs"),
        (["--json", "her.wav"], "one of the inputs"),
        (["--conditions", "--meetings", "turns.csv", "--json", "turns.csv"], "one of the inputs"),
    ],
)
def test_options_that_would_be_ignored_or_lose_a_file_are_refused(options, cause):
    assert_refused(cli("evaluate", "list.csv", *options), cause)


@pytest.mark.parametrize(
    ("heard", "gain", "warns"),
    [
        (WOMAN, 0.05, True),
        (WOMAN[:20_000], 0, True),
        (WOMAN, 0.2, False),
        (np.random.default_rng(0).normal(0, 0.1, 99_999).astype(np.float32), 0, False),
        (np.zeros(100, np.float32), 0, False),
    ],
)
def test_only_muted_speech_is_warned_of(heard, gain, warns):
    blocks = np.array_split(heard, 50)
    with warnings.catch_warnings(record=True, action="always") as said:
        output = [*warn_if_muted(lambda xs: (gain * x for x in xs), blocks, 16_000, "it")]
    np.testing.assert_array_equal(np.concatenate(output), gain * heard)
    assert len(said) == warns


def test_extract_says_when_it_kept_almost_nothing(starter, monkeypatch):
    def mute(self, blocks, *arguments, **options):
        return (0 * x for x in blocks)

    monkeypatch.setattr(type(starter), "extract_pieces", mute)
    result = cli("extract", "her.wav", "--reference", "voice.wav", "-o", "out.wav")
    assert result.exit_code == 0
    assert "Warning: Almost nothing of her.wav was kept" in result.stderr
