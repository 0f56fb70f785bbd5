"""Audio as it comes: any form, rate or level, with pauses and faults in it."""

import math
import pickle

import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st
from support import HER_VOICE, MAN, MIXTURE, REFERENCE, VOICE, WOMAN, rms

from streamtse import AudioError, BackendError, Extractor, SettingError, Stream, Voice, VoiceError
from streamtse.evaluation.signal_measures import si_sdr
from streamtse.runtime.audio.packets import Packets
from streamtse.runtime.audio.samples import Block
from streamtse.runtime.backends.observed import ObservedBackend

CHUNK, BOTH = 8_960, WOMAN + MAN
PCM = (MIXTURE[:30_000] * 32_768).astype("<i2")
HISS = np.random.default_rng(0).normal(0, 0.003, 20 * CHUNK).astype(np.float32)


def run(stream, packets):
    return [*map(stream.push, packets), stream.flush()]


@given(cuts=st.lists(st.integers(0, 4 * len(PCM)), max_size=9), channels=st.integers(1, 2))
def test_bytes_split_anywhere_equal_int16_and_floats(tiny, cuts, channels):
    data = np.repeat(PCM, channels).tobytes()
    packets = [data[a:b] for a, b in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True)]
    as_bytes = b"".join(run(tiny.open(VOICE, channels=channels), packets))
    as_int16 = tiny.extract(PCM, VOICE)
    assert (as_int16.dtype, as_int16.tobytes()) == (np.int16, as_bytes)
    as_floats = tiny.extract(PCM / 32_768, VOICE)
    assert as_floats.dtype == np.float64
    np.testing.assert_allclose(as_int16, as_floats * 32_768, atol=0.5)


def test_float_bytes_come_back_as_float_bytes(tiny):
    output = tiny.extract(MIXTURE.tobytes(), VOICE, pcm="f32le")
    assert output == tiny.extract(MIXTURE, VOICE).tobytes()


def test_views_and_empty_packets_do_not_change_a_streams_type(tiny):
    pieces = run(tiny.open(VOICE), [memoryview(PCM), [], b""])
    np.testing.assert_array_equal(np.concatenate(pieces), tiny.extract(PCM, VOICE), strict=True)


def test_channels_are_averaged_or_one_is_chosen(tiny):
    stereo = np.stack([MIXTURE, MIXTURE[::-1]], 1)[:20_000]
    for options, mono in (({}, stereo.mean(1)), ({"channel": 1}, stereo[:, 1])):
        pieces = run(tiny.open(VOICE, **options), [stereo[:-1], stereo[-1:], stereo[:0]])
        np.testing.assert_array_equal(np.concatenate(pieces), tiny.extract(mono, VOICE))


@pytest.mark.parametrize(
    ("audio", "options", "cause"),
    [
        (np.zeros((2, 999)), {}, "transposing"),
        (np.zeros((1, 999)), {}, "transposing"),
        (np.zeros((2, 2)), {}, "ambiguous"),
        (np.zeros(998), {"channels": 2}, r"\(frames, 2\)"),
        (np.zeros((9, 2, 1)), {}, "ambiguous"),
        (np.zeros(9, np.int32), {}, "full scale of int32"),
        (np.zeros(9, np.uint8), {}, "full scale of uint8"),
        (np.zeros((9, 2)), {"channel": 2}, "no channel 2"),
        (np.float32([0, np.nan]).tobytes(), {"pcm": "f32le"}, "NaN"),
    ],
)
def test_ambiguous_audio_says_what_is_expected(tiny, audio, options, cause):
    with pytest.raises(AudioError, match=cause):
        tiny.extract(audio, VOICE, **options)


@pytest.mark.parametrize(
    "options",
    [{"channels": 0}, {"channels": 2, "channel": 2}, {"pcm": "u8"}, {"max_attenuation_db": -6}],
)
def test_a_bad_format_is_refused_and_takes_no_place(tiny, options):
    with pytest.raises(SettingError):
        tiny.open(VOICE, **options)
    assert tiny.open_streams == 0


def test_int16_saturates():
    # Taking the top octaves off a full-scale square wave makes it overshoot.
    square = np.where(np.arange(96_000) // 120 % 2, 32_767, -32_768).astype(np.int16)
    wide = Stream(Echo, 0, 48_000, Packets())
    output = np.concatenate(run(wide, [square]))
    assert (output.min(), output.max()) == (-32_768, 32_767)
    assert (np.sign(output[60::120]) == np.sign(square[60::120])).all()


class Echo:
    """A model that changes nothing, to see the rest of a stream alone."""

    activities = ()

    def close(self):
        pass

    def completes_chunk(self, samples):
        return True

    def feed(self, samples):
        return [Block(samples)]

    def finish(self):
        return []


@pytest.mark.parametrize("rate", [8_000, 11_025, 44_100, 96_000])
def test_ten_minutes_at_another_rate_do_not_drift(rate):
    second = np.sin(2 * np.pi * 997 * np.arange(rate) / rate).astype(np.float32)
    stream, count = Stream(Echo, 0, rate, Packets()), 0
    for _ in range(600):
        count += len(last := stream.push(second))
    tail = np.concatenate([last, stream.flush()])
    assert count + len(tail) - len(last) == 600 * rate
    np.testing.assert_allclose(tail[-rate:][:-500], second[:-500], atol=2e-3)


@pytest.mark.parametrize("rate", [8_000, 16_000, 44_100, 48_000])
def test_a_stream_never_holds_back_more_than_its_stated_delay(tiny, rate):
    stream, held, most = tiny.open(VOICE, rate), 0, 0
    for packet in np.resize(MIXTURE, (3_000, rate // 200)):
        held += len(packet) - len(stream.push(packet))
        most = max(most, held)
    assert stream.delay_seconds - 0.1 < most / rate <= stream.delay_seconds


@pytest.mark.parametrize("peak_db", [-45, -20, 0])
def test_any_level_is_extracted_as_well_and_comes_back_at_that_level(starter, peak_db):
    gain = 10 ** (peak_db / 20) / np.abs(BOTH).max()
    usual, scaled = (starter.extract(BOTH * x, HER_VOICE) / x for x in (1, gain))
    assert si_sdr(scaled, WOMAN) == pytest.approx(si_sdr(usual, WOMAN), abs=0.3)
    chunks = [x[: len(x) // CHUNK * CHUNK].reshape(-1, CHUNK) for x in (usual, scaled)]
    np.testing.assert_allclose(*([*map(rms, x)] for x in chunks), rtol=0.1)  # no pumping


@pytest.mark.parametrize("pause", [0 * HISS, HISS, 30 * HISS], ids=["zeros", "hiss", "roar"])
def test_a_pause_gives_no_speech_and_is_forgotten_in_two_chunks(starter, pause):
    speech = BOTH[: len(BOTH) // CHUNK * CHUNK]
    output = starter.extract(np.concatenate([speech, pause, speech]), HER_VOICE)
    before, during, after = np.split(output, [len(speech), len(speech) + len(pause)])
    assert max(map(rms, during.reshape(-1, 1_280)[1:-1])) <= rms(pause)
    settled = np.s_[2 * CHUNK : len(speech)]
    scores = [si_sdr(x[settled], WOMAN[settled]) for x in (before, after)]
    assert scores[1] > scores[0] - 1


def test_activity_follows_the_target(starter):
    stream, speaking = starter.open(HER_VOICE), []
    for part in (WOMAN, MAN, HISS, 0 * HISS, BOTH):
        stream.push(part[: 6 * CHUNK])
        speaking.append(np.median(stream.activities))
        assert (len(stream.activities), stream.activity) == (6, stream.activities[-1])
    assert min(speaking[0], speaking[4]) > 0.25 > max(speaking[1:4])


def test_bypass_gives_the_input_back_and_switches_with_no_click(starter):
    mixture = soxr.resample(BOTH, 16_000, 48_000)
    stream, thirds, pieces = starter.open(HER_VOICE, 48_000), np.array_split(mixture, 3), []
    for stream.bypass, third in zip([False, True, False], thirds, strict=True):
        pieces.append(stream.push(third))
    output, wet = (
        np.concatenate([*pieces, stream.flush()]),
        starter.extract(mixture, HER_VOICE, 48_000),
    )
    on, off = len(pieces[0]), len(pieces[0]) + len(pieces[1])
    np.testing.assert_array_equal(output[on + 480 : off], mixture[on + 480 : off])
    np.testing.assert_array_equal(output[off + 480 :], wet[off + 480 :])
    np.testing.assert_allclose(output[[on, off]], [wet[on], mixture[off]], atol=0.002)


def test_attenuation_stops_at_its_limit(starter):
    free, limited = (starter.extract(MAN, HER_VOICE, max_attenuation_db=x) for x in (math.inf, 6))
    assert rms(free) < 0.25 * rms(MAN)
    assert 0.5 <= rms(limited) / rms(MAN) < 0.65


def poisoned(extractor, name, chunks):
    """Puts NaN in a buffer before the SELM runs, on these runs."""
    runs = iter(range(999))

    def observe(graph, workspace, run):
        if graph == "selm_prefill" and next(runs) in chunks:
            workspace.write(name, np.full_like(workspace.read(name), np.nan))
        run()

    return Extractor.from_backend(ObservedBackend(extractor.backend, observe))


@pytest.mark.parametrize("name", ["tail", "selm.0.value", "arlm.0.value"])
def test_nan_from_a_backend_is_never_emitted_and_poisons_no_later_chunk(starter, name):
    expected = starter.extract(BOTH, HER_VOICE)
    output = poisoned(starter, name, [2]).extract(BOTH, HER_VOICE)
    assert len(output) == len(BOTH)
    assert si_sdr(output, WOMAN) > si_sdr(expected, WOMAN) - 1
    afresh = starter.extract(BOTH[2 * CHUNK :], HER_VOICE)
    np.testing.assert_array_equal(output[2 * CHUNK :], afresh)


def test_a_backend_that_keeps_failing_closes_only_that_stream(starter):
    extractor = poisoned(starter, "tail", [1, 2])
    with pytest.raises(BackendError, match="NaN"):
        extractor.extract(BOTH, HER_VOICE)
    np.testing.assert_array_equal(*(x.extract(BOTH, HER_VOICE) for x in (extractor, starter)))


def test_enrolment_drops_silence_and_prefers_speech_to_murmur():
    gap = np.zeros(256 * 200, np.float32)
    padded = Voice(np.concatenate([gap, REFERENCE[:20_480], gap, REFERENCE[20_480:40_960], gap]))
    assert len(padded.samples) <= 40_960 + 4 * 8 * 256
    long = Voice(np.concatenate([np.tile(HISS / 9, 3), MIXTURE, HISS / 9]))
    assert rms(long.samples) > 0.9 * rms(Voice(MIXTURE).samples)


@pytest.mark.parametrize(
    ("name", "rate"), [("a.mp3", 44_100), ("a.ogg", 96_000), ("a.flac", 22_050)]
)
def test_a_reference_file_of_any_rate_gives_the_same_voice(starter, tmp_path, name, rate):
    samples = soxr.resample(HER_VOICE.samples, 16_000, rate)
    soundfile.write(tmp_path / name, np.stack([samples, samples], 1), rate)
    outputs = (starter.extract(BOTH, x) for x in (Voice.load(tmp_path / name), HER_VOICE))
    assert si_sdr(*outputs) > 20


def test_a_saved_voice_comes_back_exactly_and_suits_any_bundle(tiny, starter, tmp_path):
    starter.enroll(REFERENCE).save(tmp_path / "her.voice")
    for voice in (Voice.load(tmp_path / "her.voice"), pickle.loads(pickle.dumps(VOICE))):
        np.testing.assert_array_equal(*(tiny.extract(MIXTURE[:9_999], x) for x in (voice, VOICE)))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda x: x[:-999], "cut"),
        (lambda x: x[:9_999], "cut"),
        (lambda x: x.replace(b"format 1", b"format 2"), "later streamtse"),
    ],
)
def test_a_damaged_or_newer_voice_is_refused(tmp_path, damage, cause):
    VOICE.save(path := tmp_path / "her.voice")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(VoiceError, match=cause):
        Voice.load(path)
