"""The Python API, on a tiny exported model."""

import gc
import subprocess
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import MIXTURE, REFERENCE, VOICE, rms

from streamtse import (
    AudioError,
    BackendError,
    Extractor,
    SettingError,
    StreamClosedError,
    Voice,
    VoiceError,
)

CHUNK, DELAY = 8960, 256
RATES = st.sampled_from([16_000, 8_000, 44_100, 48_000])


@given(cuts=st.lists(st.integers(0, 50_000), max_size=12), rate=RATES)
@example(cuts=list(range(8_900, 9_000)), rate=16_000)
@example(cuts=list(range(0, 50_000, 441)), rate=44_100)
def test_packet_size_does_not_change_output(tiny, cuts, rate):
    mixture = MIXTURE[:50_000]
    with tiny.open(VOICE, rate) as stream:
        pieces = [stream.push(packet) for packet in np.split(mixture, sorted(cuts))]
        output = np.concatenate([*pieces, stream.flush()])
    np.testing.assert_array_equal(output, tiny.extract(mixture, VOICE, rate))


@given(length=st.integers(0, 30_000), rate=RATES)
@example(0, 16_000)
@example(1, 48_000)
@example(CHUNK - DELAY + 1, 16_000)
@example(CHUNK, 16_000)
def test_as_many_samples_come_out_as_went_in(tiny, length, rate):
    output = tiny.extract(MIXTURE[:length], VOICE, rate)
    assert (output.shape, output.dtype) == ((length,), np.float32)


def test_output_arrives_with_the_chunk_less_the_stated_delay(tiny):
    with tiny.open(VOICE) as stream:
        assert len(stream.push(MIXTURE[: CHUNK - 1])) == 0
        assert len(stream.push(MIXTURE[:1])) == CHUNK - tiny.delay_samples
        assert len(stream.push(MIXTURE[:CHUNK])) == CHUNK
        assert len(stream.flush()) == tiny.delay_samples


@given(chunks=st.integers(1, 8))
def test_later_audio_never_changes_emitted_samples(tiny, chunks):
    changed = MIXTURE.copy()
    changed[chunks * CHUNK :] = MIXTURE[::-1][chunks * CHUNK :] * 9
    first, second = tiny.extract(MIXTURE, VOICE), tiny.extract(changed, VOICE)
    emitted = chunks * CHUNK - DELAY
    np.testing.assert_array_equal(first[:emitted], second[:emitted])
    assert not np.array_equal(first[emitted:], second[emitted:])


def test_output_is_aligned_and_no_louder_than_the_input(tiny):
    mixture = np.zeros(9 * CHUNK, np.float32)
    burst = slice(50 * 256, 290 * 256)
    mixture[burst] = np.random.default_rng(0).normal(0, 0.01, 240 * 256)
    output = tiny.extract(mixture, VOICE)
    assert np.flatnonzero(output)[[0, -1]].tolist() == [burst.start + 1, burst.stop - 1]
    levels = [[rms(chunk) for chunk in x.reshape(9, -1)] for x in (output, mixture)]
    assert np.less_equal(*levels).all()
    assert levels[0][7] > 0.5 * levels[1][7]


def test_seed_voice_and_top_k_steer_the_output(tiny):
    def run(voice=VOICE, **options):
        return tiny.extract(MIXTURE[:20_000], voice, **options).tobytes()

    assert run(seed=1) == run(seed=1) != run(seed=2)
    assert run(seed=1, top_k=1) == run(seed=2, top_k=1)
    assert run() != run(Voice(MIXTURE))


def test_streams_on_one_extractor_do_not_disturb_each_other(tiny):
    def run(seed):
        return tiny.extract(np.roll(MIXTURE, 999 * seed), VOICE, seed=seed)

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(run, range(4))), list(map(run, range(4))))


def test_an_endless_stream_keeps_its_voice_and_its_memory(tiny):
    chunk = MIXTURE[:CHUNK]
    with tiny.open(VOICE, top_k=1) as stream, tiny.open(Voice(MIXTURE), top_k=1) as other:
        tracemalloc.start()
        for _ in range(100):
            last, others_last = stream.push(chunk), other.push(chunk)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert held < 4 * chunk.nbytes
    assert rms(last - others_last) > 1e-3 * rms(last) > 0


def test_a_dropped_voice_is_freed(tiny):
    voice = weakref.ref(tiny.enroll(REFERENCE))
    gc.collect()
    assert voice() is None


def test_a_long_reference_is_cut_to_its_speech():
    silence = np.zeros(256 * 700, np.float32)
    voice = Voice(np.concatenate([silence, MIXTURE, silence]))
    assert len(voice.samples) <= 5 * 16_000
    assert np.count_nonzero(voice.samples) > 4.5 * 16_000


@pytest.mark.parametrize("action", [lambda s: s.push(MIXTURE), lambda s: s.flush()])
def test_a_flushed_stream_is_closed(tiny, action):
    stream = tiny.open(VOICE)
    stream.flush()
    with pytest.raises(StreamClosedError, match="Open another"):
        action(stream)


@pytest.mark.parametrize(
    "packet", [np.zeros((9, 2)), np.zeros(9, np.int32), [0.0, np.nan], [np.inf], [1e30], "pcm"]
)
def test_a_bad_packet_is_refused_and_harms_nothing(tiny, packet):
    with tiny.open(VOICE) as stream:
        pieces = [stream.push(MIXTURE[:9999])]
        with pytest.raises(AudioError):
            stream.push(packet)
        pieces += [stream.push(MIXTURE[9999:]), stream.flush()]
    np.testing.assert_array_equal(np.concatenate(pieces), tiny.extract(MIXTURE, VOICE))


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        (np.zeros(80_000), "silent"),
        (np.full(80_000, 0.3), "silent"),
        (np.eye(1, 80_000, 500)[0], "silent"),
        (np.random.default_rng(0).normal(0, 0.1, 80_000), "steady sound"),
        (np.sin(np.arange(80_000) * 2 * np.pi * 50 / 16_000), "steady sound"),
        (REFERENCE[:8_000], "0.50 s long"),
        (np.zeros(0), "0.00 s long"),
    ],
)
def test_an_unusable_reference_is_refused(tiny, reference, cause):
    with pytest.raises(VoiceError, match=cause):
        tiny.enroll(reference)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"sample_rate": 16}, AudioError),
        ({"top_k": 0}, SettingError),
        ({"top_k": 5}, SettingError),
        ({"seed": -1}, SettingError),
        ({"voice": REFERENCE}, VoiceError),
    ],
)
def test_bad_stream_settings_are_typed_errors(tiny, options, error):
    with pytest.raises(error):
        tiny.open(**({"voice": VOICE} | options))


def test_another_device_is_never_replaced_by_the_cpu(bundle):
    with pytest.raises(BackendError, match="cuda"):
        Extractor(bundle(), device="cuda")


def test_the_runtime_imports_neither_torch_nor_the_exporter(bundle):
    program = """
import sys, numpy, streamtse
extractor = streamtse.Extractor(sys.argv[1])
noise = numpy.random.default_rng(0).normal(0, 0.1, 32000) * numpy.hanning(32000)
assert extractor.extract(noise, extractor.enroll(noise)).any()
assert not {"torch", "onnx", "streamtse.model", "streamtse.export"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, bundle()], check=True)
