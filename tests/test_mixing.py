"""Training examples: what the mixer makes of speech, rooms and noise."""

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import WOMAN
from training import TAPES

from streamtse import AudioError
from streamtse.acoustics import CODECS, files_of, read_rooms, through_codec
from streamtse.evaluation.signal_measures import si_sdr
from streamtse.train.channels import Surroundings
from streamtse.train.corpus import Corpus
from streamtse.train.mixing import Mixer, tape_needed
from streamtse.train.recipe import Shares

WHITE = {str(i): x for i, x in enumerate(np.random.default_rng(0).normal(0, 0.05, (8, 60_000)))}


def batch(size=32, tapes=WHITE, surroundings=None, **shares):
    mixer = Mixer(Corpus(tapes, {}), (-5, 5), Shares(**shares), surroundings)
    return mixer.batch(0, size, 12_800, 125)


def snr_db(examples):
    return 20 * (examples.target.std(1) / (examples.mixture - examples.target).std(1)).log10()


def band_db(rows, low, high):
    power = torch.fft.rfft(rows).abs().square()
    hertz = torch.fft.rfftfreq(rows.shape[1], 1 / 16_000)
    return 10 * power[:, (low <= hertz) & (hertz < high)].mean(1).log10()


@given(st.integers(0, 2**32 - 1), st.floats(0, 1), st.sampled_from([0.08, 0.8, 1.2]))
def test_any_shares_give_finite_examples_that_depend_only_on_the_seed(seed, share, crop):
    shortest = {name: x[: tape_needed(crop)] for name, x in TAPES.items()}
    mixer = Mixer(
        Corpus(shortest, {}), (-5, 5), Shares(**dict.fromkeys(Shares.model_fields, share))
    )
    first, again = (mixer.batch(seed, 4, round(crop * 16_000), 125) for _ in range(2))
    torch.testing.assert_close(first, again, atol=0, rtol=0)
    assert all(x.isfinite().all() for x in first)
    assert first.mixture.dtype == first.reference.dtype == torch.float32
    assert first.reference_frames.min() >= 63


def test_a_reference_never_overlaps_its_target():
    ramp = np.arange(1, 2001, dtype=np.float32).repeat(20)  # each value stands in one place only
    examples = Mixer(Corpus({"a": ramp}, {}), (0, 5), None).batch(0, 32, 12_800, 125)
    for target, reference, frames in zip(*examples[1:4], strict=True):
        assert not reference[: -frames * 256].any()
        assert not np.isin(reference[-frames * 256 :], target[20:-20]).any()


def test_the_papers_mixing_has_the_target_up_to_five_decibels_louder():
    snr = snr_db(Mixer(Corpus(WHITE, {}), (0, 5), None).batch(0, 64, 12_800, 63))
    assert -0.3 < snr.min() < 1 and 4 < snr.max() < 5.3


def test_the_target_keeps_its_room_and_its_line():
    examples = batch(alone=1, reverberant=1, narrowband=1)
    assert examples.mixture.equal(examples.target)
    assert (
        band_db(examples.target, 7_000, 8_000) - band_db(examples.target, 500, 1_500)
    ).min() < -60


def test_each_kind_of_example_has_its_levels():
    assert not batch(absent=1).target.any()
    assert snr_db(batch(faint=1)).min() > 7
    assert snr_db(batch(third_voice=1)).mean() < snr_db(batch()).mean()
    noise = snr_db(batch(alone=1, noisy=1))
    assert -1 < noise.min() < 5 and noise.max() > 20


def test_a_reference_shares_the_mixtures_line_only_when_told_to():
    def difference(share):
        x = batch(alone=1, narrowband=1, same_channel=share)
        tilts = [(band_db(y, 6_000, 6_500) - band_db(y, 500, 1_500)).clamp(min=-40) for y in x[1:3]]
        return (tilts[0] - tilts[1]).abs().mean()

    assert difference(1) < difference(0) / 3


def test_recorded_noise_is_used():
    hum = np.sin(2 * np.pi * 1_000 / 16_000 * np.arange(16_000)).astype(np.float32)
    x = batch(surroundings=Surroundings(noises=[hum]), alone=1, noisy=1)
    peaks = torch.fft.rfft(x.mixture - x.target).abs().argmax(1) * 16_000 / 12_800
    assert 0.4 < (peaks == 1_000).float().mean() < 1


@pytest.mark.parametrize("codec", CODECS)
def test_a_codec_keeps_the_timing_and_the_level(codec):
    speech = WOMAN[:20_001] * 1e-3
    coded = through_codec(speech, codec)
    assert 5 < si_sdr(coded, speech) < 45
    assert coded.std() == pytest.approx(speech.std(), rel=0.15)


def test_no_place_is_in_both_training_and_evaluation(tmp_path):
    names = {f"{place}-{take}.wav": f"place {place}" for place in range(30) for take in range(2)}
    for name in names:
        soundfile.write(tmp_path / name, np.r_[np.zeros(100), 0.5, 0.1], 16_000)
    rows = "".join(f"{name},{place}\n" for name, place in names.items())
    (tmp_path / "rooms.csv").write_text("file,place\n" + rows)
    trained, held = ({names[x.name] for x in files_of(tmp_path, side)} for side in (False, True))
    assert held and not trained & held and len(trained | held) == 30
    assert {int(room.argmax()) for room in read_rooms(tmp_path, held_out=True)} == {16}


def test_a_folder_with_nothing_on_one_side_is_refused(tmp_path):
    with pytest.raises(AudioError, match="no audio for training"):
        read_rooms(tmp_path, held_out=False)
