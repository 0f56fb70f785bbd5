"""`streamtse serve`, on loopback."""

import io
import json
import re
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest
import requests
import soundfile
from serving import PCM, TOKEN, call, dial, eventually, hear_out, serving, wav
from support import MIXTURE, REFERENCE, VOICE, assert_refused, bench, cli
from websockets import ConnectionClosed, InvalidStatus

from streamtse import Extractor

FLUSH = json.dumps({"type": "flush"})
FILES = {"mixture": wav(MIXTURE[:30_000], 22_050), "reference": wav(REFERENCE)}


@pytest.fixture
def two(tiny):
    return Extractor.from_backend(tiny.backend, max_streams=2)


@pytest.fixture
def url(two):
    with serving(two) as url:
        yield url


def test_live_pcm_split_anywhere_equals_the_api(url, tiny):
    def converse(seed):
        with call(url, sample_rate=8_000, channels=2, seed=seed) as line:
            for offset in range(0, len(PCM), 777):
                line.send(PCM[offset : offset + 777])
            line.send(FLUSH)
            return hear_out(line)

    with ThreadPoolExecutor(2) as pool:
        for seed, (audio, messages, code) in enumerate(pool.map(converse, range(2))):
            assert audio == tiny.extract(PCM, VOICE, 8_000, seed, channels=2)
            assert ([x["type"] for x in messages], code) == (["activity"] * 5 + ["done"], 1000)
    metrics = requests.get(f"{url}/metrics").text
    assert 'streamtse_requests_total{code="1000",kind="stream"} 2.0' in metrics
    assert "streamtse_chunk_seconds_count 8.0" in metrics
    assert "streamtse_streams 0.0" in metrics


def test_bypass_can_be_set_in_a_call(url):
    with call(url) as line:
        for message in (json.dumps({"type": "set", "bypass": True}), PCM, FLUSH):
            line.send(message)
        assert hear_out(line)[0] == PCM


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([b"audio"], "JSON text"),
        (["{"], "Invalid JSON"),
        (['{"samplerate": 8000}'], "samplerate"),
        (['{"sample_rate": 8}', wav(REFERENCE)], "sample rate is 8"),
        (["{}", "{}"], "must be binary"),
        (["{}", b"not audio"], "Cannot decode the reference"),
        (["{}", wav(0 * REFERENCE)], "silent"),
        (["{}", wav(REFERENCE), '{"type": "dance"}'], "Bad type"),
        (['{"pcm": "f32le"}', wav(REFERENCE), np.float32([np.nan]).tobytes()], "NaN"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_message_is_named_and_frees_its_place(url, two, messages, cause):
    with dial(url) as line:
        for message in messages:
            line.send(message)
        _, replies, code = hear_out(line)
    assert (code, cause in replies[-1]["message"]) == (1008, True)
    eventually(lambda: two.open_streams == 0)


def test_one_caller_too_many_is_told_to_come_back(url, tiny):
    with call(url) as first, call(url), dial(url) as third:
        third.send("{}")
        assert hear_out(third)[2] == 1013
        for message in (PCM, FLUSH):
            first.send(message)
        assert hear_out(first)[0] == tiny.extract(PCM, VOICE)


def test_quiet_vanished_and_deaf_clients_cost_only_themselves(two, tiny):
    with serving(two, idle_seconds=0.5, handshake_seconds=0.5) as url:
        with call(url) as quiet, dial(url) as mute:
            quiet.send(PCM)
            audio, _, code = hear_out(quiet)
            assert (len(audio), code, hear_out(mute)[2]) == (len(PCM), 1001, 1008)
        with call(url) as vanished:
            vanished.send(PCM)
            vanished.socket.shutdown(socket.SHUT_RDWR)
        eventually(lambda: two.open_streams == 0)
        with call(url, sample_rate=384_000, pcm="f32le") as deaf, ThreadPoolExecutor() as pool:

            def flood():
                with suppress(ConnectionClosed, OSError):
                    while True:
                        deaf.send(bytes(1_000_000))

            pool.submit(flood)
            with call(url) as other:
                for message in (PCM, FLUSH):
                    other.send(message)
                assert hear_out(other)[0] == tiny.extract(PCM, VOICE)
            eventually(lambda: two.open_streams == 0)
            with suppress(OSError):
                deaf.socket.shutdown(socket.SHUT_RDWR)


def test_an_oversized_message_closes_its_call(two):
    with serving(two, max_message_bytes=300_000) as url, call(url) as line:
        line.send(bytes(300_001))
        assert hear_out(line)[2] == 1009


def test_a_file_equals_the_api_and_never_reaches_the_disk(url, tiny, monkeypatch):
    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "rollover", None)
    long = np.tile(MIXTURE, 4)
    reply = requests.post(f"{url}/v1/extract", files=FILES | {"mixture": wav(long, 96_000)})
    output, rate = soundfile.read(io.BytesIO(reply.content))
    assert rate == 96_000
    np.testing.assert_allclose(output, tiny.extract(long, VOICE, 96_000), atol=1e-4)


@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        ({"files": {"mixture": FILES["mixture"]}}, 400, "two files"),
        ({"files": FILES | {"mixture": b"text"}}, 400, "Cannot decode the mixture"),
        ({"files": FILES | {"mixture": wav(MIXTURE[:0])}}, 400, "no samples"),
        ({"files": FILES | {"mixture": wav(MIXTURE[:40_000])}}, 413, "over 2 s"),
        ({"files": FILES | {"mixture": bytes(500_000)}}, 413, "at most 500000"),
        ({"data": b"audio"}, 415, "multipart"),
        ({"data": b"audio", "headers": {"Content-Type": "multipart/form-data"}}, 400, "multipart"),
    ],
)
def test_a_bad_upload_is_named(two, request_, status, cause):
    with serving(two, max_upload_bytes=500_000, max_file_seconds=2) as url:
        reply = requests.post(f"{url}/v1/extract", **request_)
    assert (reply.status_code, cause in reply.json()["error"]) == (status, True)


@pytest.mark.parametrize(("size", "status"), [(9, b"408"), (2_000, b"413")])
def test_an_upload_of_unstated_length_is_bounded_in_size_and_time(two, size, status):
    head = (
        b"POST /v1/extract HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n"
        b"Content-Type: multipart/form-data; boundary=b\r\n\r\n%x\r\n" % size
    )
    with (
        serving(two, max_upload_bytes=1_000, idle_seconds=0.2) as url,
        socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as raw,
    ):
        raw.sendall(head + b"--b\r\n".ljust(size, b"a") + b"\r\n")
        assert raw.recv(12).split()[1] == status


@pytest.mark.parametrize(
    "headers", [{"Origin": "http://other.test"}, {"Origin": "null"}, {"Host": "rebound.test"}]
)
def test_other_origins_and_names_are_refused(url, headers):
    assert requests.post(f"{url}/v1/extract", files=FILES, headers=headers).status_code == 403
    if "Origin" in headers:
        with pytest.raises(InvalidStatus, match="403"):
            dial(url, origin=headers["Origin"])


def test_a_token_guards_all_but_the_page_and_health(two):
    bearer = {"Authorization": f"Bearer {TOKEN}", "Origin": "https://ours.test"}
    with serving(two, token=TOKEN, origins=("https://ours.test",)) as url:
        statuses = [requests.get(url + path).status_code for path in ("/", "/health", "/metrics")]
        assert statuses == [200, 200, 401]
        assert requests.post(f"{url}/v1/extract", files=FILES).status_code == 401
        reply = requests.post(f"{url}/v1/extract", files=FILES, headers=bearer)
        assert (reply.ok, reply.headers["Access-Control-Allow-Origin"]) == (True, bearer["Origin"])
        with call(url, token=TOKEN), dial(url) as stranger:
            stranger.send(json.dumps({"token": "é" + TOKEN}))
            assert "token" in hear_out(stranger)[1][0]["message"]


def test_the_command_refuses_an_open_address_or_a_weak_token(monkeypatch):
    monkeypatch.delenv("STREAMTSE_TOKEN", raising=False)
    assert_refused(cli("serve", "--host", "0.0.0.0"), "STREAMTSE_TOKEN")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_refused(cli("serve", "--port", taken.getsockname()[1]), "Cannot listen")
    monkeypatch.setenv("STREAMTSE_TOKEN", "short")
    assert_refused(cli("serve"), "under 16")


def test_shutdown_flushes_open_streams_and_logs_why(bundle, tiny):
    program = [sys.executable, "-u", "-c", "from streamtse.cli.main import main; main()"]
    options = ["serve", "--bundle", bundle(), "--port", "0", "--threads", "1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(program + options, **pipes) as server:
        try:
            server.stdout.readline()
            with call(re.search(r"http\S+", server.stdout.readline())[0]) as line:
                line.send(PCM)
                line.ping().wait()
                server.send_signal(signal.SIGTERM)
                audio, messages, code = hear_out(line)
            assert (audio, messages[-1], code) == (tiny.extract(PCM, VOICE), {"type": "done"}, 1012)
            opened, ended = server.communicate(timeout=20)[0].splitlines()
            name = re.search(r"INFO (stream \w+) opened$", opened)[1]
            assert re.search(f"{name} ended code=1012 .* reason='The service is shutting", ended)
        finally:
            server.kill()


def test_shutdown_tells_callers_that_are_not_yet_streaming_to_try_again(two):
    head = b"POST /v1/extract HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n"
    head += b"Content-Type: multipart/form-data; boundary=b\r\n\r\n"
    with ExitStack() as clients:
        with serving(two, drain_seconds=0.2) as url:
            raw = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))
            clients.enter_context(raw).sendall(head)
            line = clients.enter_context(dial(url))
        assert (raw.recv(12).split()[1], hear_out(line)[2]) == (b"503", 1013)


@pytest.mark.parametrize("through_server", [False, True])
def test_the_capacity_search_reports_each_trial(bundle, tmp_path, through_server):
    folder = bundle("tiny-random", 160, "fp32", "--context", 0.32, "--max-streams", 4)
    with serving(Extractor(folder, threads=1)) as url:
        source = ["--url", url] if through_server else ["--bundle", folder]
        result = bench("--streams", *source, "--count", 2, "--json", tmp_path / "r.json")
    saved = json.loads((tmp_path / "r.json").read_text())
    on_time = [x for x in saved["trials"] if not x["missed_deadlines"]]
    assert saved["streams"] == max((x["streams"] for x in on_time), default=0) <= 4
    assert all(x["chunks"] == 2 * x["streams"] for x in on_time)
    assert f"Streams held: {saved['streams']}" in result.stdout
