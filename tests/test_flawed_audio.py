"""A DC offset or an inverted channel does no harm, and a long reference takes little memory."""

import io
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from support import HER_VOICE, LAURA, MAN, MIXTURE, REFERENCE, VOICE, WOMAN, cli, relative_error

from streamtse import AudioError, Extractor, Voice, VoiceError
from streamtse.audio import read_model_rate
from streamtse.starter import DEMO_RECORDINGS

BOTH = WOMAN + MAN
HER_REFERENCE = read_model_rate(DEMO_RECORDINGS / "woman-reference.ogg")
HISS = np.random.default_rng(0).normal(0, 0.001, 20 * 16_000).astype(np.float32)
FLAWS = {
    "offset": lambda x: x + 0.05,
    "small offset": lambda x: x - 0.01,
    "inverted": lambda x: np.stack([x, -x], 1),
    "inverted with an offset": lambda x: np.stack([x, -x], 1) + 0.05,
    "one of four inverted": lambda x: np.stack([x, x, -x, x], 1),
}


def snr_db(output):
    """Unlike SI-SDR, this also counts a wrong level, or an offset that is left in."""
    return -20 * np.log10(relative_error(output, WOMAN))


@pytest.mark.parametrize("flaw", FLAWS)
def test_flawed_audio_extracts_as_clean_audio_does(starter, flaw):
    clean, spoil = snr_db(starter.extract(BOTH, HER_VOICE)), FLAWS[flaw]
    assert snr_db(starter.extract(spoil(BOTH), HER_VOICE)) > clean - 0.2
    assert snr_db(starter.extract(BOTH, starter.enroll(spoil(HER_REFERENCE)))) > clean - 0.2


def test_an_inverted_channel_is_found_under_each_channels_own_hiss(starter):
    left, right = BOTH + HISS[: len(BOTH)], BOTH + HISS[-len(BOTH) :]
    stereo = (np.stack([left, sign * right], 1) for sign in (1, -1))
    clean, inverted = (snr_db(starter.extract(x, HER_VOICE)) for x in stereo)
    assert inverted > clean - 0.2


def test_flawed_files_give_what_flawed_arrays_give(bundle, tiny, in_tmp_path):
    mixture, reference = map(FLAWS["inverted with an offset"], (MIXTURE, REFERENCE))
    soundfile.write("mix.wav", mixture, 16_000, "FLOAT")
    soundfile.write("ref.wav", reference, 16_000, "FLOAT")
    options = ["--reference", "ref.wav", "-o", "out.wav", "--bundle", bundle(), "--threads", 1]
    assert cli("extract", "mix.wav", *options).exit_code == 0
    output = soundfile.read("out.wav", dtype="float32")[0]
    np.testing.assert_array_equal(output, tiny.extract(mixture, Voice(reference)))


@given(cuts=st.lists(st.integers(0, 30_000), max_size=12), bypass=st.booleans())
def test_packet_size_does_not_change_what_is_made_of_flawed_audio(tiny, cuts, bypass):
    left = MIXTURE[:30_000]
    stereo = np.stack([left, np.where(np.arange(30_000) < 6_000, -left, left)], 1) + 0.05
    options = {"channels": 2, "max_attenuation_db": 0 if bypass else np.inf}
    with tiny.open(VOICE, **options) as stream:
        pieces = [*map(stream.push, np.split(stereo, sorted(cuts))), stream.flush()]
    np.testing.assert_array_equal(np.concatenate(pieces), tiny.extract(stereo, VOICE, **options))


def test_two_people_on_their_own_channels_are_just_averaged(tiny):
    stereo = np.stack([WOMAN, MAN], 1)
    np.testing.assert_array_equal(tiny.extract(stereo, VOICE, max_attenuation_db=0), BOTH / 2)


def test_offline_models_lose_the_offset_unless_run_as_published(bundle):
    extractor = Extractor(bundle(None, None, "fp32", "--context", 2, **LAURA), threads=1)
    quiet = MIXTURE[:16_000] / 100
    assert extractor.extract(quiet + 0.05, VOICE).std() < 2 * quiet.std()
    reference = REFERENCE[:16_000] + np.float32(0.5)
    output = extractor.extract_as_published(quiet, reference)
    assert np.abs(output).max() == pytest.approx(np.abs(reference).max())


def test_a_stored_voice_opens_unchanged_even_with_an_offset(tmp_path):
    samples = VOICE.samples + np.float32(0.05)
    with soundfile.SoundFile(tmp_path / "a.voice", "w", 16_000, 1, "FLOAT", format="WAV") as file:
        file.comment = f"streamtse voice, format 1, {len(samples)} samples"
        file.write(samples)
    np.testing.assert_array_equal(Voice.load(tmp_path / "a.voice").samples, samples)


@pytest.mark.parametrize("source", ["path", "upload", "array", "bytes"])
def test_a_long_reference_is_enrolled_in_little_memory(tmp_path, source):
    speech, silence = (REFERENCE * 32_768).astype(np.int16), np.zeros(256 * 40_000, np.int16)
    long = np.concatenate([silence, speech, silence[:16_000]])
    soundfile.write(path := tmp_path / "long.flac", long, 16_000)
    upload, data = io.BytesIO(path.read_bytes()), long.tobytes()
    enrol = Voice.load if source in ("path", "upload") else Voice
    tracemalloc.start()
    voice = enrol({"path": path, "upload": upload, "array": long, "bytes": data}[source])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < long.nbytes / 2
    np.testing.assert_array_equal(voice.samples, Voice(long[256 * 39_900 :]).samples)


def test_a_reference_that_hides_its_length_is_still_held_to_the_limit():
    soundfile.write(file := io.BytesIO(), np.tile(REFERENCE, 3), 16_000, format="FLAC")
    file.getbuffer()[22:26] = bytes(4)
    with pytest.raises(VoiceError, match="1 to 4 s"):
        Voice.load(file, 4)


@pytest.mark.parametrize("name", ["alice.wav", Path("alice.wav")])
def test_a_files_name_in_place_of_samples_says_what_to_call(tiny, name):
    with pytest.raises(VoiceError, match=r"Voice\.load"):
        tiny.enroll(name)
    with pytest.raises(AudioError, match="file's name"):
        tiny.extract(name, VOICE)
    with pytest.raises(VoiceError, match=r"Voice\.load"):
        tiny.open(name)


@pytest.mark.parametrize("container", ["WAV", "OGG"])
def test_a_files_bytes_are_loaded_as_a_file_and_never_as_pcm(quick_starter, container):
    soundfile.write(file := io.BytesIO(), REFERENCE, 16_000, format=container)
    data = file.getvalue()
    with pytest.raises(VoiceError, match=r"not raw PCM.*Voice\.load"):
        quick_starter.enroll(data)
    with pytest.raises(AudioError, match="not raw PCM"):
        quick_starter.extract(data, VOICE)
    np.testing.assert_array_equal(Voice.load(data).samples, Voice.load(io.BytesIO(data)).samples)
