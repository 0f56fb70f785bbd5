"""Running the service on loopback, and talking to it."""

import io
import json
import socket
import threading
import time
from contextlib import contextmanager

import soundfile
from support import MIXTURE, REFERENCE
from websockets import ConnectionClosed
from websockets.sync.client import connect

from streamtse.serve.app import Server
from streamtse.serve.settings import Settings

PCM = (MIXTURE[:40_000] * 32_768).astype("<i2").tobytes()
TOKEN = "a secret for these tests"


def wav(samples, rate=16_000):
    soundfile.write(file := io.BytesIO(), samples, rate, "FLOAT", format="WAV")
    return file.getvalue()


@contextmanager
def serving(extractor, **settings):
    server = Server(extractor, Settings(**settings))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


def dial(url, **options):
    return connect(url.replace("http", "ws") + "/v1/stream", proxy=None, **options)


@contextmanager
def call(url, reference=None, kind=None, **start):
    with dial(url) as line:
        line.send(json.dumps(start | ({"reference": kind} if kind else {})))
        if kind != "none":
            line.send(reference or wav(REFERENCE))
        assert (reply := json.loads(line.recv(20)))["type"] == "ready", reply
        yield line


def hear_out(line):
    """The audio, the JSON messages and the close code."""
    audio, messages = b"", []
    try:
        while True:
            if isinstance(message := line.recv(20), bytes):
                audio += message
            else:
                messages.append(json.loads(message))
    except ConnectionClosed as closed:
        return audio, messages, closed.rcvd and closed.rcvd.code


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
