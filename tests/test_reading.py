"""Recordings come out whole and in step, or the error says how much could not be read."""

import io
import re
import struct
import subprocess
import sys
import warnings

import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st
from recordings import KINDS, encoded
from support import WOMAN, relative_error, rms

from streamtse import AudioError, Voice
from streamtse.audio import AudioFile, read_model_rate

RATE = 16_000
SPEECH = np.resize(WOMAN, 12 * RATE)
FILES = {kind: encoded(SPEECH, kind) for kind in [*KINDS, "ogg"]}


def read(data, channel=None):
    with AudioFile(io.BytesIO(data), channel, "the file") as file:
        assert file.samplerate == RATE
        return file.whole()


def assert_ends_with_speech(samples, most_lag=0):
    """The last seconds of SPEECH are where they belong, but for an encoder's padding."""
    wanted = SPEECH[-3 * RATE : -RATE // 4]
    nearby = samples[len(samples) - 3 * RATE - most_lag : len(samples) - RATE // 4]
    start = np.correlate(nearby, wanted, "valid").argmax()
    assert relative_error(nearby[start:][: len(wanted)], wanted) < 0.3


def seconds_lost(data):
    with pytest.raises(AudioError, match="Cannot decode the file") as error:
        read(data)
    return float(re.search(r"about ([\d.]+) s could not be read", str(error.value))[1])


@pytest.mark.parametrize("kind", sorted(FILES.keys() - {"aac", "mp3"}))
def test_each_format_is_read_whole_from_a_path_or_an_upload(tmp_path, kind):
    (path := tmp_path / "no ending").write_bytes(FILES[kind])
    samples = read_model_rate(path)
    assert len(samples) == len(SPEECH)
    assert_ends_with_speech(samples)
    voices = (Voice.load(source).samples for source in (path, io.BytesIO(FILES[kind])))
    np.testing.assert_array_equal(*voices)


@pytest.mark.parametrize("kind", ["mp3", "wav", "flac", "webm", "aac"])
def test_a_file_written_to_a_pipe_is_read_whole(kind):
    # Noise takes the most bits, so a length guessed from the first frames is far too short.
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, RATE)
    samples = read(encoded(np.concatenate([noise, np.zeros(9 * RATE), SPEECH]), kind, piped=True))
    assert 22 * RATE <= len(samples) <= 22.15 * RATE
    assert_ends_with_speech(samples, 1_200)


@pytest.mark.parametrize("kind", ["mp3", "ogg", "opus", "flac", "aac"])
def test_joined_files_are_read_to_the_end(kind):
    samples = read(encoded(SPEECH[: 2 * RATE], kind) + FILES[kind])
    assert 14 * RATE <= len(samples) <= 14.25 * RATE
    assert_ends_with_speech(samples, 1_200)


def test_tags_and_another_rate_at_the_join_of_two_mp3_files():
    picture = np.random.default_rng(0).bytes(2**16)
    tags = b"TAG" + bytes(125) + b"ID3\4\0\0\0\4\0\0" + picture
    second = encoded(soxr.resample(SPEECH, RATE, 32_000), "mp3", 32_000)
    samples = read(FILES["mp3"] + tags + second)
    assert 24 * RATE <= len(samples) <= 24.25 * RATE
    assert rms(samples[-12 * RATE :]) == pytest.approx(rms(samples[: 12 * RATE]), rel=0.05)


@given(stated=st.sampled_from([0, 2**31 - 1, 2**32 - 1]) | st.integers(1, len(SPEECH) - 4))
def test_a_wav_with_a_stale_length_is_read_whole(stated):
    data = bytearray(FILES["wav"])
    struct.pack_into("<I", data, 4, stated)
    struct.pack_into("<I", data, data.index(b"data") + 4, stated)
    np.testing.assert_array_equal(read(data), read(FILES["wav"]))


@pytest.mark.parametrize(
    "tail", [b"cue \xe8\3\0\0" + b"x" * 1_000, b"TAG" + b"x" * 125, bytes(300)], ids=len
)
def test_what_follows_a_wavs_samples_is_not_taken_for_more(tail):
    np.testing.assert_array_equal(read(FILES["wav"] + tail), read(FILES["wav"]))


@pytest.mark.parametrize(
    "form",
    [
        *({"subtype": x} for x in ("PCM_U8", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")),
        *({"format": x} for x in ("RF64", "W64", "CAF", "AU", "NIST", "AIFF")),
        {"format": "FLAC", "subtype": "PCM_24"},
        {"endian": "BIG"},
    ],
    ids=str,
)
def test_lossless_samples_are_exact(form):
    file = io.BytesIO()
    soundfile.write(file, SPEECH[:RATE].reshape(-1, 8), RATE, **({"format": "WAV"} | form))
    expected = soundfile.read(io.BytesIO(file.getvalue()), dtype="float32")[0]
    np.testing.assert_array_equal(read(file.getvalue(), channel=5), expected[:, 5])


@pytest.mark.parametrize("kind", sorted(FILES.keys() - {"wav", "aiff"}))
def test_a_damaged_middle_is_refused_with_the_amount(kind):
    data = bytearray(FILES[kind])
    start, size = len(data) // 2, len(data) // 12
    data[start : start + size] = bytes(size)
    assert 0.7 < seconds_lost(data) < 6


@pytest.mark.parametrize("kind", ["wav", "aiff", "flac", "mp3", "webm"])
def test_a_file_cut_short_is_refused_with_the_amount(kind):
    assert seconds_lost(FILES[kind][: len(FILES[kind]) // 2]) == pytest.approx(6, abs=1)


@pytest.mark.parametrize("kind", ["wav", "aiff"])
def test_joined_files_that_cannot_be_read_as_one_are_refused(kind):
    assert seconds_lost(FILES[kind] * 2) == pytest.approx(12, abs=0.1)


@pytest.mark.parametrize("kind", ["ogg", "opus"])
def test_no_page_of_an_ogg_goes_missing_unnoticed(kind):
    for page in [*re.finditer(b"OggS", FILES[kind])][2:-1]:
        data = bytearray(FILES[kind])
        data[page.start() + 300] ^= 1
        assert seconds_lost(data) > 0.2


def test_an_interrupted_ogg_gives_all_that_it_holds():
    samples = read(FILES["ogg"][: len(FILES["ogg"]) // 2])
    assert len(samples) > 4 * RATE
    np.testing.assert_array_equal(samples, read(FILES["ogg"])[: len(samples)])


def test_one_bad_frame_becomes_silence_with_a_warning():
    data = bytearray(encoded(soxr.resample(SPEECH, RATE, 48_000), "flac", 48_000))
    data[len(data) // 2] ^= 1
    with pytest.warns(UserWarning, match="96 ms"), AudioFile(io.BytesIO(data)) as file:
        assert_ends_with_speech(samples := soxr.resample(file.whole(), 48_000, RATE))
    assert len(samples) == len(SPEECH)


@pytest.mark.parametrize("kind", ["webm", "opus"])
def test_a_pause_in_the_timestamps_is_silence_and_a_late_start_is_not(kind):
    paused = read(encoded(SPEECH, kind, times=lambda x: x + 2 * RATE * (x >= 5 * RATE - 200)))
    assert len(paused) == pytest.approx(14 * RATE, abs=RATE / 100)
    late = read(encoded(SPEECH, kind, times=lambda x: x + 7_200 * RATE))
    assert len(late) == pytest.approx(12 * RATE, abs=RATE / 100)


@pytest.mark.parametrize("kind", ["ogg", "opus", "mp3", "flac", "m4a", "webm", "aac", "wav"])
@given(place=st.floats(0, 0.95), noise=st.binary(min_size=1, max_size=300))
def test_any_damage_gives_the_whole_length_or_an_audio_error(kind, place, noise):
    data = bytearray(FILES[kind])
    start = 1_000 + round(place * (len(data) - 1_000))
    data[start : start + len(noise)] = noise
    try:
        with warnings.catch_warnings(action="ignore"):
            assert len(read(data)) == pytest.approx(len(SPEECH), abs=RATE / 4)
    except AudioError as error:
        assert "Cannot decode the file" in str(error)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.ffconcat", "ffconcat version 1.0\nfile other.mp3\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:12\n#EXTINF:12,\nother.mp3\n#EXT-X-ENDLIST"),
    ],
)
def test_a_playlist_never_opens_the_files_that_it_names(tmp_path, in_tmp_path, name, text):
    (tmp_path / "other.mp3").write_bytes(FILES["mp3"])
    (tmp_path / name).write_text(text)
    for source in (name, io.BytesIO(text.encode())):
        with pytest.raises(AudioError, match="not a recording"):
            Voice.load(source)


def test_the_codecs_are_not_imported_until_a_file_is_read():
    program = (
        "import sys, streamtse.audio, streamtse.cli.main\n"
        "print(*{'av', 'soundfile', 'charset_normalizer'} & set(sys.modules), end='')"
    )
    assert subprocess.check_output([sys.executable, "-c", program]) == b""
