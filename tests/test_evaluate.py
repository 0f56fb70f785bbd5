"""`streamtse evaluate`: its lists, measures and reports."""

import json

import numpy as np
import pytest
import soundfile
import transformers
from support import HER_VOICE, MAN, MIXTURE, WOMAN, assert_refused, cli

from streamtse import BackendError
from streamtse.evaluation.cases import Case, mix, read_cases
from streamtse.evaluation.metrics import Models, WordErrors, dnsmos, load_metric
from streamtse.evaluation.scoring import IMPROVEMENT, System, score
from streamtse.evaluation.signal_measures import si_sdr
from streamtse.runtime.audio.samples import finite

HEADER = "target,interferer,reference,snr_db\n"


@pytest.fixture
def listed(tmp_path):
    for name, samples in (("her", WOMAN), ("him", MAN), ("voice", HER_VOICE.samples)):
        soundfile.write(tmp_path / f"{name}.wav", samples[:32_000], 16_000, "FLOAT")
    rows = (f"her.wav,him.wav,voice.wav,{snr}\n" for snr in (1, 3, 5))
    (tmp_path / "list.csv").write_text(HEADER + "".join(rows))
    return tmp_path / "list.csv"


def test_mixing_and_scoring_agree_on_decibels():
    noise = np.random.default_rng(0).normal(size=50_000).astype(np.float32)
    target, interferer = mix(MIXTURE, noise, -4)
    assert len(target) == len(interferer) == 50_000
    assert si_sdr(3 * (target + interferer), target) == pytest.approx(-4, abs=0.1)


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "a.wav,b.wav,c.wav,1.5\n",
        "\ufeffMy list\r\n\r\nid;Target;Interferer;Reference; SNR dB\r\n"
        ";;;;\r\n1;a.wav;b.wav;c.wav;1,5",
        'snr_db\ttarget\tinterferer\treference\n\n1.5\t"a.wav"\tb.wav \tc.wav\n',
    ],
)
def test_lists_as_people_save_them(tmp_path, text):
    (tmp_path / "list.csv").write_bytes(text.encode())
    files = [tmp_path / name for name in ("a.wav", "b.wav", "c.wav")]
    both = Case("as listed", *files, 1.5), Case("SNR negated", *files, -1.5)
    assert read_cases(tmp_path / "list.csv") == [both]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n", "no header"),
        (HEADER, "no mixtures"),
        (HEADER + "a,b,c,1,5\n", "Line 2"),
        (HEADER + "\na,b,c,loud\n", "Line 3"),
        (HEADER + "a,b,c,1\nTotal,,,1\n", "Line 3"),
        (HEADER + "a,b,c,1\n", "There is no file"),
        ("mixture_ID,source_1_path,source_2_path\n1-1-1_2-1-1,a,b\n", "only one utterance"),
        ("mixture_ID,source_1_path,source_2_path,source_1_gain\n1_2,a,b,1\n", "only one source"),
    ],
)
def test_a_bad_list_names_its_fault(tmp_path, text, cause):
    (tmp_path / "list.csv").write_text(text)
    assert_refused(cli("evaluate", tmp_path / "list.csv"), cause)


def test_libri2mix_gives_each_source_another_utterance_as_its_reference(listed):
    listed.write_text(
        "mixture_ID,source_1_path,source_1_gain,source_2_path,source_2_gain\n"
        "1-1-1_2-1-1,her.wav,0.5,him.wav,2\n2-1-2_1-1-2,his.wav,1,voice.wav,1\n"
    )
    hers, his = read_cases(listed)[0]
    assert (hers.reference.name, his.reference.name) == ("voice.wav", "his.wav")
    target, _, mixture = his.audio()
    np.testing.assert_allclose(target, 2 * MAN[:32_000])
    np.testing.assert_allclose(mixture, target + WOMAN[:32_000] / 2)


def test_known_systems_get_their_known_scores(listed):
    quiet = System("quiet", lambda heard, _: heard / 10)
    null = System("null", lambda heard, _: heard * 0)
    score([quiet, null], read_cases(listed), [])
    sides = quiet.summary()
    assert [x["Wrong speaker, %"].value for x in sides.values()] == [0, 100, 50]
    assert sides["both"][IMPROVEMENT].value == pytest.approx(0, abs=1e-3)
    assert sides["both"]["Target absent: leakage, dB"].value == pytest.approx(-20)
    assert [x.summary()["both"]["Inference success, %"].value for x in (quiet, null)] == [100, 0]


def test_a_failed_output_gets_no_credit_and_a_failed_backend_stops_the_run(listed):
    def broken(heard, _):
        raise BackendError("The card has gone.")

    failing = System("NaN", lambda heard, _: finite(heard * np.nan))
    score([failing], read_cases(listed), [])
    both = failing.summary()["both"]
    assert both["Inference success, %"].value == both["Target absent: leakage, dB"].value == 0
    with pytest.raises(BackendError, match="gone"):
        score([System("broken", broken)], read_cases(listed), [])


def test_reports_set_bundles_beside_the_mixture(listed, bundle, starter_bundle, tmp_path):
    result = cli(
        "evaluate",
        listed,
        "--bundle",
        bundle(),
        "--bundle",
        starter_bundle,
        "--measure",
        "none",
        "--threads",
        1,
        "--json",
        tmp_path / "r.json",
        "--plot",
        tmp_path / "p.svg",
    )
    systems = json.loads((tmp_path / "r.json").read_text())["systems"]
    mixture, noise, starter = (x["scores"]["both"][IMPROVEMENT] for x in systems)
    assert noise["high"] < -10 < mixture["value"] == 0 < starter["low"]
    assert starter["low"] < starter["value"] < starter["high"]
    assert "{value:.2f} [{low:.2f}, {high:.2f}]".format(**starter) in result.stdout
    assert "Real-time factor" in (tmp_path / "p.svg").read_text()


def test_a_measure_that_was_asked_for_must_load(listed, bundle, tmp_path):
    result = cli("evaluate", listed, "--bundle", bundle(), "--measure=wer", "--whisper", tmp_path)
    assert_refused(result, "Cannot load the model for wer")


def test_word_errors_are_counted_against_the_clean_text():
    metric = WordErrors.__new__(WordErrors)
    metric.target = lambda _: "the cat sat down here"
    assert metric.score(WOMAN, "a cat sat down") == {"WER, %": (200, 4)}


def test_dnsmos_prefers_clean_speech_to_noisy():
    clean = np.resize(WOMAN, 145_000)
    noise = np.random.default_rng(0).normal(0, clean.std(), len(clean)).astype(np.float32)
    assert dnsmos(clean)["DNSMOS BAK"] > dnsmos(clean + noise)["DNSMOS BAK"] + 1


@pytest.mark.parametrize("measure", ["similarity", "speechbert"])
def test_model_measures_put_the_target_above_another_voice(tmp_path, measure):
    transformers.set_seed(0)
    config = transformers.WavLMConfig(
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=[8] * 7,
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        tdnn_dim=[16] * 5,
        xvector_output_dim=16,
        initializer_range=0.5,
    )
    transformers.WavLMForXVector(config).save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    metric = load_metric(measure, Models(speaker_model=str(tmp_path), speech_model=str(tmp_path)))
    ((same, _),), ((other, _),) = (
        metric.score(x, metric.target(WOMAN)).values() for x in (WOMAN, MAN)
    )
    assert other < 0.9999 < same == pytest.approx(1, abs=1e-5)
