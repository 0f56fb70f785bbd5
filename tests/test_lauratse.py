"""LauraTSE offline and live, on a tiny seeded model."""

import itertools
import json
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from support import (
    HER_VOICE,
    LAURA,
    MIXTURE,
    ONE_LAYER,
    REFERENCE,
    VOICE,
    assert_refused,
    bench,
    export,
    rms,
    tiny_model,
    watching,
    worst_errors,
)

from streamtse import AudioError, Extractor, SettingError
from streamtse.chunking import Offline
from streamtse.model.codecs.level import levelled_segment
from streamtse.model.families import steps_for
from streamtse.runtime.backends.pytorch.backend import TorchBackend

CONTEXT = ("--context", 2)
SEGMENT, OVERLAP, CHUNK = 32_000, 7_680, 8_960


@pytest.fixture(scope="module")
def offline(bundle):
    return Extractor(bundle(None, None, "fp32", *CONTEXT, **LAURA), threads=1)


@pytest.fixture(scope="module")
def live(bundle):
    return Extractor(bundle(None, 560, "fp32", **LAURA), threads=1)


@pytest.mark.parametrize(
    ("chunk", "precision", "options", "limit"),
    [(None, "fp32", CONTEXT, 1e-4), (560, "fp32", (), 1e-4), (None, "int8", CONTEXT, 5e-2)],
)
def test_bundles_equal_the_whole_sequence_forward(bundle, chunk, precision, options, limit):
    config = LAURA | ONE_LAYER if precision == "int8" else LAURA
    assert max(worst_errors(bundle(None, chunk, precision, *options, **config)).values()) <= limit


@pytest.mark.parametrize("chunk", [None, 560])
def test_tensorrt_engines_build_and_follow_each_segments_length(bundle, request, chunk):
    pytest.importorskip("tensorrt_rtx")
    folder = bundle(None, chunk, "fp16", *CONTEXT, "--gpu", "sm89", **LAURA, **ONE_LAYER)
    expected = Extractor(folder, "cpu", 1).extract(MIXTURE[:50_000], VOICE)
    request.getfixturevalue("simulated")
    np.testing.assert_array_equal(Extractor(folder).extract(MIXTURE[:50_000], VOICE), expected)


@given(length=st.integers(0, 90_000), rate=st.sampled_from([16_000, 44_100]))
@example(1, 16_000)
@example(SEGMENT, 16_000)
@example(SEGMENT + 1, 16_000)
def test_offline_output_is_as_long_as_its_input_however_that_arrives(offline, length, rate):
    mixture = MIXTURE[:length]
    whole = offline.extract(mixture, VOICE, rate)
    assert len(whole) == length
    blocks = offline.extract_pieces(np.array_split(mixture, 7), VOICE, rate)
    np.testing.assert_array_equal(np.concatenate([*blocks]), whole)


@pytest.mark.parametrize("kind", ["offline", "live"])
def test_the_level_follows_the_mixture(request, kind):
    extractor = request.getfixturevalue(kind)
    loud, quiet = (extractor.extract(MIXTURE * gain, VOICE, top_k=1) for gain in (1, 1 / 8))
    np.testing.assert_allclose(quiet * 8, loud, atol=1e-4)
    assert 0.3 * rms(MIXTURE) < rms(loud) <= rms(MIXTURE)
    assert not extractor.extract(np.zeros(40_000), VOICE).any()


def test_a_long_recording_takes_flat_memory_and_segments_share_their_overlap(offline):
    generated = []
    watched = Extractor.from_backend(watching(offline.backend, "arlm", "spoken", generated))
    tracemalloc.start()
    for _ in watched.extract_pieces(itertools.repeat(MIXTURE[:16_000], 60), VOICE):
        held, _ = tracemalloc.get_traced_memory()
        if len(generated) < 3:
            early = held
    tracemalloc.stop()
    assert held < early + 4 * 4 * SEGMENT
    for before, after in itertools.pairwise(generated):
        np.testing.assert_array_equal(before[:, -OVERLAP // 640 :], after[:, : OVERLAP // 640])


class Tone(torch.nn.Module):
    """Each call comes in another phase and at another level: the worst case for a seam."""

    calls = 0

    def forward(self, latents):
        self.calls += 1
        time = torch.arange(latents.shape[1] * 640, device=latents.device)
        return (self.calls % 3 + 1) * torch.sin(time * 0.1 + self.calls)[None]


def test_segments_join_with_no_click_and_no_step_in_level():
    model = tiny_model(**LAURA)
    model.codec.decoder = Tone()
    extractor = Extractor.from_backend(TorchBackend(steps_for(model, Offline(2))))
    output = extractor.extract(np.sin(np.arange(90_000) * 0.3), VOICE)
    assert np.abs(np.diff(output)).max() < 0.11
    levels = np.sqrt(np.square(output[:89_600].reshape(-1, 1_280)).mean(1))
    assert levels.min() > 0.6 * levels.max() > 0.4


def test_a_segment_starts_at_the_last_ones_level_and_ends_at_its_own():
    tone = torch.sin(torch.arange(SEGMENT) * 0.3)[None]
    output = levelled_segment(9 * tone, tone, torch.tensor([[0.2]]), OVERLAP)[0].numpy()
    assert rms(output[:OVERLAP]) == pytest.approx(0.2, abs=0.01)
    assert rms(output[2 * OVERLAP :]) == pytest.approx(rms(tone.numpy()), abs=0.01)


def test_live_chunks_reread_a_bounded_window_and_keep_their_tokens(live):
    generated = []
    watched = Extractor.from_backend(watching(live.backend, "arlm", "spoken", generated))
    with watched.open(VOICE) as stream:
        sizes = [len(stream.push(chunk)) for chunk in MIXTURE[: 6 * CHUNK].reshape(6, -1)]
    assert sizes == [CHUNK - live.delay_samples] + [CHUNK] * 5
    assert [tokens.shape[1] for tokens in generated] == [14, 28, 42, 42, 42, 42]
    for before, after in itertools.pairwise(generated):
        np.testing.assert_array_equal(before[:, 14 - after.shape[1] :], after[:, :-14])


def test_a_live_stream_passes_audio_until_it_has_a_voice_and_can_change_it(live):
    stream, output = live.open(top_k=1), []
    parts = MIXTURE[: 6 * CHUNK].reshape(3, -1)
    for stream.voice, part in zip([None, HER_VOICE, VOICE], parts, strict=True):
        output.append(stream.push(part))
    output = np.concatenate([*output, stream.flush()]).reshape(3, -1)
    np.testing.assert_array_equal(output[0], parts[0])
    np.testing.assert_array_equal(output[2, 320:], live.extract(parts[2], VOICE, top_k=1)[320:])


def test_a_model_that_only_wants_to_stop_still_gives_output():
    model = tiny_model(**LAURA).requires_grad_(False)
    model.selm.output.bias[32] = 50  # the first codebook's end token
    extractor = Extractor.from_backend(TorchBackend(steps_for(model, Offline(4))))
    assert len(extractor.extract_as_published(MIXTURE[:9_000], REFERENCE[:30_000])) == 640
    assert extractor.extract(MIXTURE[:9_000], VOICE)[-640:].any()


def test_what_a_bundle_cannot_do_is_refused_with_advice(offline, live):
    with pytest.raises(SettingError, match="cannot stream"):
        offline.open(VOICE)
    with pytest.raises(SettingError, match="--offline"):
        live.extract_as_published(MIXTURE, REFERENCE)
    with pytest.raises(AudioError, match=r"the reference .* longer --context"):
        offline.extract_as_published(MIXTURE[:9_000], REFERENCE)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--model", "lauratse", "--chunk", 480], "quality falls fast"),
        (["--model", "starter", "--offline"], "always stream"),
        (["--offline", "--chunk", 560], "no chunks"),
        (["--offline", "--context", 61], "context"),
    ],
)
def test_impossible_exports_are_refused(tmp_path, options, cause):
    assert_refused(export(*options, "-o", tmp_path / "b"), cause)


def test_bench_times_whole_recordings(bundle, tmp_path):
    folder = bundle(None, None, "fp32", *CONTEXT, **LAURA)
    result = bench("--bundle", folder, "--count", 1, "--threads", 1, "--json", tmp_path / "r.json")
    saved = json.loads((tmp_path / "r.json").read_text())
    assert saved["runtime"]["rtf"] == pytest.approx(saved["runtime"]["p50_ms"] / 5_000)
    assert "codec_segment" in saved["baselines"]["PyTorch eager"]["stages_ms"]
    assert "offline" in result.stdout
