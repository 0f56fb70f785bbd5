"""LiveKit Agents and Twilio Media Streams, with no connection to either."""

import base64
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import soxr
from namespaces import needs_namespaces, run_offline
from serving import TOKEN, hear_out
from support import MAN, ROOT, WOMAN, g711
from websockets.sync.client import connect

from streamtse.evaluation.signal_measures import si_sdr

LIVEKIT_PYTHON = ROOT / ".venv/livekit/bin/python"
needs_livekit = pytest.mark.skipif(
    not LIVEKIT_PYTHON.exists(), reason="needs `make .venv/livekit/ready`"
)
CALL = np.concatenate([WOMAN[:80_000], (WOMAN + MAN)[:64_000]])
SID = "MZ" + 32 * "0"


def pcm(samples, rate):
    return (soxr.resample(samples, 16_000, rate) * 32_768).astype(np.int16)


@needs_livekit
@needs_namespaces
def test_a_livekit_agent_hears_one_voice_in_steady_frames(quick_starter, tmp_path):
    call, path = pcm(CALL, 24_000), tmp_path / "audio.npz"
    np.savez(path, call=call, before=pcm(CALL[:16_000], 48_000), after=call[24_000:48_000])
    # The example in the docs runs in the same process, as LiveKit is slow to import.
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/adapters.md").read_text(), re.S)[1]
    program = (ROOT / "tests/livekit_program.py").read_text()
    run_offline(example + program, path, python=LIVEKIT_PYTHON)
    found, stream = np.load(path), quick_starter.open(None, 24_000)
    delay = int(np.ceil(stream.delay_seconds * 24_000))
    expected = np.concatenate([np.zeros(delay, np.int16), stream.push(call)])
    np.testing.assert_array_equal(found["heard"], expected[: len(call)])
    assert (
        si_sdr(found["heard"][120_000 + delay :] / 1, pcm(WOMAN, 24_000)[: 96_000 - delay] / 1)
        > 3.5
    )
    left, right = found["before"].reshape(-1, 2).T
    assert (len(left), left.tolist()) == (48_000, right.tolist())
    # The audio that was held back when the format changed comes out first.
    assert si_sdr(found["after"][:delay] / 1, call[24_000 - delay : 24_000] / 1) > 10
    np.testing.assert_array_equal(found["after"][delay:], call[24_000 : 48_000 - delay])


@pytest.fixture(scope="module")
def example():
    command = [sys.executable, ROOT / "examples/twilio_media_streams.py", "0"]
    environment = os.environ | {"STREAMTSE_TOKEN": TOKEN}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"ws://\S+", server.stdout.readline())[0]
        finally:
            server.kill()


def twilio_messages(parts, token):
    """A call, as twilio.com/docs/voice/media-streams/websocket-messages describes it.

    Each of `parts` is mu-law audio, or a key that is pressed.
    """
    call = {"accountSid": "AC" + 32 * "0", "callSid": "CA" + 32 * "0"}
    form = {"encoding": "audio/x-mulaw", "sampleRate": 8_000, "channels": 1}
    start = {"streamSid": SID, "tracks": ["inbound"], "mediaFormat": form}
    events, chunk = [("start", call | start | {"customParameters": {"token": token}})], 0
    for part in parts:
        if isinstance(part, str):
            events.append(("dtmf", {"track": "inbound_track", "digit": part}))
            continue
        for offset in range(0, len(part), 160):
            times = {"timestamp": str(20 * chunk), "chunk": str(chunk := chunk + 1)}
            payload = base64.b64encode(part[offset : offset + 160]).decode()
            events.append(("media", {"track": "inbound", **times, "payload": payload}))
    yield {"event": "connected", "protocol": "Call", "version": "1.0.0"}
    for number, (event, body) in enumerate([*events, ("mark", {"name": "a"}), ("stop", call)], 1):
        yield {"event": event, "sequenceNumber": str(number), "streamSid": SID, event: body}


def test_the_twilio_example_learns_the_caller_and_answers_in_mulaw(example, quick_starter):
    call = g711(soxr.resample(CALL, 16_000, 8_000))
    with connect(example, proxy=None, max_queue=None) as line:
        for message in twilio_messages([call, "*", call[:8_000]], TOKEN):
            line.send(json.dumps(message))
        _, replies, code = hear_out(line)
    assert {(*x, x["event"], x["streamSid"], *x["media"]) for x in replies} == {
        ("event", "streamSid", "media", "media", SID, "payload")
    }
    audio = b"".join(base64.b64decode(x["media"]["payload"]) for x in replies)
    stream = quick_starter.open(pcm="mulaw")
    expected = stream.push(call)
    stream.bypass = True
    assert (audio, code) == (expected + stream.push(call[:8_000]), 1000)
    assert si_sdr(g711(audio)[40_000:70_000], soxr.resample(WOMAN, 16_000, 8_000)[:30_000]) > 3.5


def test_the_twilio_example_refuses_a_wrong_token(example):
    with connect(example, proxy=None) as line:
        for message in list(twilio_messages([], "wrong"))[:2]:
            line.send(json.dumps(message))
        assert hear_out(line) == (b"", [], 1008)
