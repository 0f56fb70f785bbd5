"""What a live call needs of a stream: little delay, G.711, and a voice that can change."""

import math

import numpy as np
import pytest
import soxr
from hypothesis import given
from hypothesis import strategies as st
from support import HER_VOICE, HIS_VOICE, MAN, MIXTURE, VOICE, WOMAN, g711, rms, slowed

from streamtse import SettingError, Voice, VoiceError
from streamtse.evaluation.signal_measures import si_sdr
from streamtse.runtime.audio.resampling import Resampler

BOTH, CHUNK, LAG = WOMAN + MAN, 1_280, 256
RATES = [4_000, 8_000, 11_025, 12_000, 22_050, 24_000, 44_100, 48_000, 96_000, 384_000]


def streamed(stream, *parts):
    """Push each part, or call it if it is a function, and return all the output."""
    output = []
    for part in parts:
        if callable(part):
            part()
        else:
            output.append(stream.push(part))
    return np.concatenate([*output, stream.flush()])


@pytest.mark.parametrize("rate", RATES)
def test_resampling_both_ways_adds_at_most_10_ms(quick_starter, rate):
    stream, held, most = quick_starter.open(None, rate), 0, 0
    for packet in np.resize(MIXTURE, (500, rate // 1_000)):
        held += len(packet) - len(stream.push(packet))
        most = max(most, held)
    assert 0.09 < most / rate <= stream.delay_seconds <= 0.080 + 0.016 + 0.010


@pytest.mark.parametrize("rate", RATES)
def test_no_tone_comes_back_with_an_alias_within_60_db(rate):
    nyquist, time = min(rate, 16_000) / 2, np.arange(rate // 4) / rate
    for hertz in [*np.linspace(0.05, 1.3, 51) * nyquist, 0.3 * rate, 0.49 * rate]:
        if hertz >= rate / 2:
            continue
        waves = np.stack([np.sin(2 * np.pi * hertz * time), np.cos(2 * np.pi * hertz * time)], 1)
        heard = Resampler(rate, 16_000)(waves[:, 0].astype(np.float32), last=True)
        middle = np.s_[rate // 20 : rate // 5]
        rest = Resampler(16_000, rate)(heard, last=True)[middle]
        if hertz < nyquist:  # the tone itself may stay, at any gain
            rest = rest - waves[middle] @ np.linalg.lstsq(waves[middle], rest)[0]
        assert rms(rest) < 1e-3 * rms(waves), hertz


@pytest.mark.parametrize("pcm", ["mulaw", "alaw"])
def test_g711_is_read_and_written_at_8_khz_as_ffmpeg_reads_it(starter, pcm):
    call, reference = (g711(soxr.resample(x, 16_000, 8_000), pcm) for x in (BOTH, WOMAN))
    voice = starter.enroll(reference, pcm=pcm)
    np.testing.assert_array_equal(voice.samples, Voice(g711(reference, pcm), 8_000).samples)
    output = starter.extract(call, voice, pcm=pcm)
    assert si_sdr(g711(output, pcm), starter.extract(g711(call, pcm), voice, 8_000)) > 30
    codes = bytes(range(256))
    with starter.open(pcm=pcm) as stream:
        passed = stream.push(codes) + stream.flush()
    np.testing.assert_array_equal(g711(passed, pcm), g711(codes, pcm))


def test_a_g711_call_that_sent_nothing_still_ends_with_bytes(quick_starter):
    rest = quick_starter.open(pcm="mulaw").flush()
    assert (type(rest), len(rest)) == (bytes, 0)


@pytest.mark.parametrize("rate", [8_000, 48_000])
def test_a_stream_with_no_voice_passes_audio_until_it_has_learnt_one(quick_starter, rate):
    hiss = np.random.default_rng(0).normal(0, 0.001, 4 * 16_000).astype(np.float32)
    parts = [soxr.resample(x, 16_000, rate) for x in (hiss, WOMAN[:32_000], WOMAN[32_000:], BOTH)]
    voices, counts = [], []
    stream = quick_starter.open(None, rate, on_enroll=voices.append)
    steps = [x for part in parts for x in (part, lambda: counts.append(len(voices)))]
    output = streamed(stream, *steps)
    assert (counts, voices) == ([0, 0, 1, 1], [stream.voice])
    np.testing.assert_array_equal(output[: 6 * rate], np.concatenate(parts)[: 6 * rate])
    assert si_sdr(output[-len(parts[3]) :], soxr.resample(WOMAN, 16_000, rate)) > 3.5


def test_a_stream_enrols_when_told_to_and_not_before_it_has_heard_enough(quick_starter):
    voices = []
    stream = quick_starter.open(enroll_seconds=math.inf, on_enroll=voices.append)
    with pytest.raises(VoiceError, match="said more"):
        stream.enroll()
    output = streamed(stream, MAN, lambda: voices.append(stream.voice), stream.enroll, BOTH)
    assert voices == [None, stream.voice]
    assert si_sdr(output[len(MAN) :], MAN) > 3.5


def test_a_change_of_voice_loses_nothing_and_is_a_fade_between_the_two(quick_starter):
    stream, cut = quick_starter.open(HER_VOICE), 40 * CHUNK
    output = streamed(stream, BOTH[:cut], lambda: setattr(stream, "voice", HIS_VOICE), BOTH[cut:])
    hers, his = quick_starter.extract(BOTH, HER_VOICE), quick_starter.extract(BOTH[cut:], HIS_VOICE)
    share = np.clip(np.arange(len(his)) / 320, 0, 1)
    np.testing.assert_array_equal(output[:cut], hers[:cut])
    np.testing.assert_allclose(output[cut:], (1 - share) * hers[cut:] + share * his, atol=1e-6)


@given(
    rate=st.sampled_from([8_000, 16_000, 44_100]),
    steps=st.lists(
        st.tuples(
            st.sampled_from([("voice", x) for x in (None, HER_VOICE, HIS_VOICE)])
            | st.tuples(st.sampled_from(["bypass", "residual"]), st.booleans()),
            st.floats(0, 0.2),
        ),
        max_size=6,
    ),
)
def test_no_switch_clicks_or_loses_a_sample(quick_starter, rate, steps):
    tone = (0.3 * np.sin(2 * np.pi * 200 * np.arange(2 * rate) / rate)).astype(np.float32)
    stream, sent = quick_starter.open(HER_VOICE, rate), rate // 4
    output = [stream.push(tone[:sent])]
    for setting, seconds in steps:
        setattr(stream, *setting)
        output.append(stream.push(tone[sent : (sent := sent + int(seconds * rate))]))
    output = np.concatenate([*output, stream.push(tone[sent : sent + rate // 4]), stream.flush()])
    assert len(output) == sent + rate // 4
    edges = rate // 20
    assert np.abs(np.diff(output[edges:-edges])).max() < 1.5 * np.abs(np.diff(tone)).max()


@pytest.mark.parametrize("rate", [8_000, 16_000, 48_000])
def test_the_residual_and_the_target_add_up_to_the_mixture(starter, rate):
    both, man = (soxr.resample(x, 16_000, rate) for x in (BOTH, MAN))
    target, rest = (starter.extract(both, HER_VOICE, rate, residual=x) for x in (False, True))
    np.testing.assert_allclose(target + rest, both, atol=1e-6)
    assert si_sdr(rest, man) > 3.5


def test_a_generative_model_has_no_residual(tiny):
    with pytest.raises(SettingError, match="model that filters"):
        tiny.open(VOICE, residual=True)
    assert tiny.open_streams == 0


def test_sound_above_8_khz_is_kept_and_turned_down_with_the_band_below(starter):
    def band(samples, low, high):
        hertz = np.fft.rfftfreq(len(samples), 1 / 48_000)
        return np.linalg.norm(np.fft.rfft(samples)[(low < hertz) & (hertz < high)])

    gains = []
    for speech in (WOMAN, MAN):
        # Modulation copies each voice's top octave to 8.5 to 12 kHz, in step with the original.
        narrow = soxr.resample(speech, 16_000, 48_000)
        top = (
            narrow
            - soxr.resample(soxr.resample(speech, 16_000, 8_000), 8_000, 48_000)[: len(narrow)]
        )
        wide = narrow + top * np.cos(2 * np.pi * np.arange(len(top)) / 3).astype(np.float32)
        output = starter.extract(wide, HER_VOICE, 48_000)
        below, above = (band(output, *x) / band(wide, *x) for x in ((4e3, 7e3), (8.5e3, 12e3)))
        assert above == pytest.approx(below, abs=0.1)
        gains.append(above)
    assert gains[0] > 0.7 > 0.35 > gains[1]


def test_late_chunks_are_counted_and_nothing_is_dropped(quick_starter, monkeypatch):
    # Each slow chunk loses 50 ms, and each quick one wins back 80.
    stream = slowed(quick_starter, monkeypatch, [0, 0.13, 0.13, 0.13]).open(HER_VOICE)
    early = stream.push(BOTH[: 4 * CHUNK])
    assert (stream.late_chunks, stream.lag_seconds) == (3, pytest.approx(0.15))
    output = np.concatenate([early, streamed(stream, BOTH[4 * CHUNK : 9 * CHUNK])])
    assert (stream.late_chunks, stream.skipped_chunks, stream.lag_seconds) == (4, 0, 0)
    np.testing.assert_array_equal(output, quick_starter.extract(BOTH[: 9 * CHUNK], HER_VOICE))


def test_past_its_limit_on_lag_a_stream_passes_audio_until_it_has_caught_up(
    quick_starter, monkeypatch
):
    stream = slowed(quick_starter, monkeypatch, [0, 0, 0.3]).open(HER_VOICE, max_lag_seconds=0.1)
    output = streamed(stream, BOTH)
    assert (len(output), stream.skipped_chunks) == (len(BOTH), 3)
    skipped = np.s_[3 * CHUNK - LAG : 6 * CHUNK]
    np.testing.assert_array_equal(output[skipped], BOTH[skipped])
    afresh = quick_starter.extract(BOTH[6 * CHUNK :], HER_VOICE)
    np.testing.assert_array_equal(output[7 * CHUNK :], afresh[CHUNK:])


@pytest.mark.parametrize(
    "options",
    [{"enroll_seconds": 0.1}, {"on_enroll": 1}, {"max_lag_seconds": -1}, {"residual": "no"}],
    ids=str,
)
def test_a_bad_option_is_named(quick_starter, options):
    with pytest.raises(SettingError, match=next(iter(options))):
        quick_starter.open(**options)
