"""The service's options, its failures, and clients that stall. All on loopback."""

import io
import socket
from contextlib import ExitStack, suppress

import numpy as np
import pytest
import requests
import soundfile
from serving import PCM, call, dial, eventually, hear_out, serving, wav
from support import MIXTURE, REFERENCE, VOICE
from websockets.sync.client import connect

from streamtse import BundleError, Extractor
from streamtse.runtime.backends.observed import ObservedBackend

FILES = {"mixture": wav(MIXTURE[:30_000]), "reference": wav(REFERENCE)}


def raw_connection(url):
    return socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=20)


def read_until_closed(raw):
    """Raises TimeoutError if the service leaves the connection open."""
    data = b""
    with suppress(ConnectionError):
        while piece := raw.recv(2**20):
            data += piece
    return data


@pytest.mark.parametrize(
    "options",
    [{"max_attenuation_db": 0}, {"max_attenuation_db": 6.5, "seed": 3}, {"top_k": 1, "channel": 1}],
    ids=str,
)
def test_a_file_takes_a_streams_options(tiny, options):
    stereo = np.stack([MIXTURE[:30_000], MIXTURE[:30_000] / 2 + MIXTURE[30_000:60_000] / 4], 1)
    with serving(tiny) as url:
        files = FILES | {"mixture": wav(stereo)}
        reply = requests.post(f"{url}/v1/extract", params=options, files=files)
    expected = tiny.extract(stereo, VOICE, **options)
    np.testing.assert_allclose(soundfile.read(io.BytesIO(reply.content))[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("max_attenuation=0", "no option 'max_attenuation'"),
        ("sample_rate=8000", "no option 'sample_rate'"),
        ("seed=1&seed=2", "repeated"),
        ("seed=", "Bad seed"),
        ("max_attenuation_db=nan", "Bad max_attenuation_db"),
        ("channel=-1", "Bad channel"),
        ("channel=1", "no channel 1"),
        ("top_k=0", "top_k is 0"),
    ],
)
def test_a_bad_option_for_a_file_is_named(tiny, query, cause):
    with serving(tiny) as url:
        reply = requests.post(f"{url}/v1/extract?{query}", files=FILES)
    assert (reply.status_code, cause in reply.json()["error"]) == (400, True)


def test_options_in_the_wrong_place_are_refused(tiny):
    with serving(tiny) as url:
        reply = requests.post(f"{url}/v1/extract", data={"seed": 1}, files=FILES)
        assert (reply.status_code, "in the query" in reply.json()["error"]) == (400, True)
        with connect(url.replace("http", "ws") + "/v1/stream?seed=1", proxy=None) as line:
            _, messages, code = hear_out(line)
        assert (code, "first message" in messages[0]["message"]) == (1008, True)


@pytest.mark.parametrize(
    ("error", "cause"),
    [(None, "NaN"), (BundleError("It is damaged."), "damaged"), (OSError("secret"), "log")],
    ids=["NaN", "ours", "unexpected"],
)
def test_the_services_own_failure_is_not_blamed_on_the_client(tiny, error, cause):
    last_graph = tiny.backend.manifest.programs["first"][-1]

    def fail(graph, workspace, run):
        run()
        if graph == last_graph and error:
            raise error
        if graph == last_graph:
            workspace.write("output", workspace.read("output") * np.nan)

    with serving(Extractor.from_backend(ObservedBackend(tiny.backend, fail))) as url:
        reply = requests.post(f"{url}/v1/extract", files=FILES)
        with call(url) as line:
            line.send(PCM)
            _, messages, code = hear_out(line)
    assert (reply.status_code, code) == (500, 1011)
    assert cause in reply.json()["error"] and cause in messages[-1]["message"]


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"GET /health HTTP/1.1\r\nHost: local",
        b"GET /health HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n",
    ],
    ids=["nothing", "half a request", "an unfinished body"],
)
def test_a_connection_with_no_request_is_closed_after_the_idle_time(tiny, sent):
    with serving(tiny, idle_seconds=1, handshake_seconds=600) as url, raw_connection(url) as raw:
        raw.sendall(sent)
        if sent.endswith(b"\r\n\r\n"):
            assert raw.recv(1_000).startswith(b"HTTP/1.1 200")
            raw.sendall(b"1")  # which cancels uvicorn's own keep-alive timer
        assert b"HTTP" not in read_until_closed(raw)


def test_a_silent_websocket_is_closed_after_the_idle_time(tiny):
    with serving(tiny, idle_seconds=1, handshake_seconds=600) as url, dial(url) as line:
        assert hear_out(line)[2] == 1008


def test_a_crowd_of_silent_connections_is_thinned_and_health_stays_good(tiny):
    two = Extractor.from_backend(tiny.backend, max_streams=2)
    with serving(two, idle_seconds=600, handshake_seconds=600) as url, ExitStack() as opened:
        oldest = opened.enter_context(raw_connection(url))
        with call(url) as line:
            with pytest.raises(TimeoutError):
                line.recv(0.3)  # so that the watchdog has seen which is the oldest
            for _ in range(270):
                opened.enter_context(raw_connection(url))
            assert requests.get(f"{url}/health").status_code == 200
            assert read_until_closed(oldest) == b""
            line.send(PCM)
            assert isinstance(line.recv(20), bytes)


def test_websockets_that_have_not_started_are_limited_in_number(tiny, monkeypatch):
    monkeypatch.setattr("streamtse.serve.service.SPARE_CONNECTIONS", 1)
    one = Extractor.from_backend(tiny.backend, max_streams=1)
    with serving(one, handshake_seconds=60) as url, dial(url), dial(url), dial(url) as third:
        assert hear_out(third)[2] == 1013
        assert requests.get(f"{url}/health").status_code == 200


def test_an_unread_reply_counts_as_a_file_until_its_client_is_dropped(tiny):
    # The reply, of 14 MB, is more than the kernel's buffers take.
    files = FILES | {"mixture": wav(np.zeros(7_000_000), 384_000)}
    request = requests.Request("POST", "http://localhost/v1/extract", files=files).prepare()
    headers = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    head = f"POST /v1/extract HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n".encode()
    with serving(tiny, max_files=1, idle_seconds=2) as url, raw_connection(url) as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
        deaf.sendall(head + request.body)
        assert deaf.recv(12) == b"HTTP/1.1 200"
        assert requests.post(f"{url}/v1/extract").status_code == 503
        eventually(lambda: requests.post(f"{url}/v1/extract").status_code == 415)
        assert len(read_until_closed(deaf)) < 14_000_000
