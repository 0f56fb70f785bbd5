"""What a live call needs of the WebSocket, and what the service logs of it."""

import json
import logging
import re

import numpy as np
import pytest
import requests
import soxr
from serving import call, dial, eventually, hear_out, serving, wav
from support import HER_VOICE, HIS_VOICE, MAN, WOMAN, g711, slowed

from streamtse import Voice

BOTH = (WOMAN + MAN)[:32_000].tobytes()
HERS, HIS = wav(HER_VOICE.samples), wav(HIS_VOICE.samples)
HER, HIM = Voice(HER_VOICE.samples), Voice(HIS_VOICE.samples)


@pytest.fixture(scope="module")
def url(starter):
    with serving(starter) as url:
        yield url


def converse(url, *messages, **start):
    """Return the audio, and the messages other than activity."""
    with call(url, **{"pcm": "f32le"} | start) as line:
        for message in (*messages, {"type": "flush"}):
            line.send(json.dumps(message) if isinstance(message, dict) else message)
        audio, replies, _ = hear_out(line)
    return audio, [x for x in replies if x["type"] != "activity"]


def kinds(replies):
    return [reply["type"] for reply in replies]


@pytest.mark.parametrize("pcm", ["mulaw", "alaw"])
def test_a_phone_call_with_a_raw_reference_equals_the_api(url, starter, pcm):
    line, reference = (g711(soxr.resample(x, 16_000, 8_000), pcm) for x in (MAN[:32_000], WOMAN))
    audio, _ = converse(url, line, reference=reference, kind="pcm", pcm=pcm, residual=True)
    assert audio == starter.extract(line, Voice(reference, pcm=pcm), pcm=pcm, residual=True)


def test_a_call_with_no_voice_says_when_it_has_enrolled(url, starter):
    audio, replies = converse(url, WOMAN.tobytes(), kind="none", enroll_seconds=2)
    stream = starter.open(pcm="f32le", enroll_seconds=2)
    assert audio == stream.push(WOMAN.tobytes()) + stream.flush()
    assert kinds(replies) == ["enrolled", "done"]


def test_a_call_enrols_when_told_to_and_outlives_being_told_too_soon(url):
    now = {"type": "enroll"}
    audio, replies = converse(url, now, WOMAN.tobytes(), now, now, kind="none", enroll_seconds=None)
    assert kinds(replies) == ["refused", "enrolled", "refused", "done"]
    assert (len(audio), audio[:400_000]) == (WOMAN.nbytes, WOMAN.tobytes()[:400_000])


def test_the_voice_and_the_residual_change_in_a_call_as_in_the_api(url, starter):
    audio, replies = converse(
        url,
        *(BOTH, {"type": "voice"}, HIS),
        *(BOTH, {"type": "voice"}, b"not audio", {"type": "set", "residual": True}),
        *(BOTH, {"type": "voice", "reference": "pcm"}, HER_VOICE.samples.tobytes()),
        *(BOTH, {"type": "voice", "reference": "none"}, BOTH),
        reference=HERS,
    )
    assert kinds(replies) == ["enrolled", "refused", "enrolled", "done"]
    stream, expected = starter.open(HER, pcm="f32le"), b""
    for stream.voice, stream.residual in [(HER, 0), (HIM, 0), (HIM, 1), (HER, 1), (None, 1)]:
        expected += stream.push(BOTH)
    assert audio == expected + stream.flush()


def test_a_raw_reference_has_the_same_limit_as_a_file(url):
    with dial(url) as line:
        line.send(json.dumps({"pcm": "mulaw", "reference": "pcm"}))
        line.send(bytes(301 * 8_000))
        _, (reply,), code = hear_out(line)
    assert (code, "1 to 300 s" in reply["message"]) == (1008, True)


def test_late_and_skipped_chunks_are_in_the_messages_and_the_metrics(quick_starter, monkeypatch):
    with serving(slowed(quick_starter, monkeypatch, [0, 0.3])) as url:
        with call(url, max_lag_seconds=0.1) as line:
            for packet in np.zeros((9, 1_280), np.int16):
                line.send(packet.tobytes())
            line.send(json.dumps({"type": "flush"}))
            replies = hear_out(line)[1]
        metrics = requests.get(f"{url}/metrics").text
    assert [x["lag_seconds"] for x in replies[:5]] == [0, 0.22, 0.14, 0.06, 0]
    assert (replies[-2]["late_chunks"], replies[-2]["skipped_chunks"]) == (3, 3)
    assert re.findall(r"^streamtse_(\w+)_chunks_total 3.0", metrics, re.M) == ["late", "skipped"]


@pytest.fixture
def log():
    records, handler, logger = [], logging.Handler(), logging.getLogger("streamtse")
    handler.emit = lambda record: records.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield records
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)


def test_each_connection_is_logged_with_its_id_its_end_and_the_reason(url, log):
    with dial(url) as line:
        line.send(json.dumps({"reference": "none"}))
        name = json.loads(line.recv())["id"]
    eventually(lambda: len(log) == 2)
    with dial(url) as line:
        line.send(json.dumps({"two\nlines": 1}))
        hear_out(line)
    reply = requests.post(f"{url}/v1/extract", files={"mixture": b"", "reference": HERS})
    left, bad, file = log[1::2]
    assert re.match(f"stream {name} ended code=1006 .*left without a flush", left)
    assert ("code=1008" in bad, r"Bad two\nlines" in bad) == (True, True)
    assert re.match(f"file {reply.headers['X-Request-Id']} ended code=400 .*the mixture", file)
