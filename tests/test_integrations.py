"""Pipes, Pipecat, Ray Serve, and the examples in the docs."""

import asyncio
import json
import re
import runpy
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import soxr
from click.testing import CliRunner
from serving import PCM, TOKEN, call, hear_out, serving
from support import MIXTURE, REFERENCE, ROOT, VOICE, assert_refused, g711
from websockets import ConnectionClosed

from streamtse.cli.main import main


@pytest.fixture
def home(bundle, tmp_path, monkeypatch):
    """A folder with the files that the docs name."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(bundle(), "bundle")
    soundfile.write("alice.wav", REFERENCE, 16_000, "FLOAT")
    soundfile.write("meeting.wav", np.frombuffer(PCM, "<i2"), 16_000)


def piped(*arguments, data=PCM):
    options = ["extract", *arguments, "--reference", "alice.wav", "--bundle", "bundle"]
    return CliRunner().invoke(main, [*options, "--threads", "1"], data, catch_exceptions=False)


def test_a_pipe_answers_each_chunk_while_its_input_is_still_open(home, tiny):
    program = [sys.executable, "-c", "from streamtse.cli.main import main; main()", "extract"]
    options = ["-", "-o", "-", "--rate", "16000", "--threads", "1"]
    options += ["--reference", "alice.wav", "--bundle", "bundle"]
    with subprocess.Popen(
        program + options, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdin.write(PCM[: 2 * 8_960 + 1])
        child.stdin.flush()
        first = child.stdout.raw.read(1_000)
        child.send_signal(signal.SIGINT)  # the source gets it too, and what it has sent is kept
        rest, _ = child.communicate(PCM[2 * 8_960 + 1 :])
    assert first + rest == tiny.extract(PCM, VOICE)


def test_either_end_of_a_pipe_may_be_a_file(home, tiny):
    assert piped("meeting.wav", "-o", "-").stdout_bytes == tiny.extract(PCM, VOICE)
    stereo = ["--rate", "8000", "--channels", "2", "--channel", "1", "--pcm", "f32le"]
    assert piped("-", "-o", "o.flac", *stereo, data=MIXTURE.tobytes()).exit_code == 0
    expected = tiny.extract(MIXTURE[1::2], VOICE, 8_000)
    np.testing.assert_allclose(soundfile.read("o.flac")[0], expected, atol=1e-4)


@pytest.mark.parametrize("pcm", ["mulaw", "alaw"])
def test_a_pipe_takes_g711_with_a_raw_reference(in_tmp_path, quick_starter, pcm):
    call = b"\xff\xfb" + g711(MIXTURE[:8_000], pcm)  # which starts as an MP3 frame does
    Path("alice.raw").write_bytes(reference := g711(REFERENCE, pcm))
    options = ["--pcm", pcm, "--reference", "alice.raw", "--raw-reference", "--chunk", "80"]
    result = CliRunner().invoke(main, ["extract", "-", "-o", "-", "--residual", *options], call)
    voice = quick_starter.enroll(reference, pcm=pcm)
    assert result.stdout_bytes == quick_starter.extract(call, voice, pcm=pcm, residual=True)


def test_a_pipe_that_cannot_be_read_as_it_is_is_refused(home):
    assert_refused(piped("-", "-o", "-"), "--rate")
    assert_refused(piped("-", "-o", "-", "--rate", "8000", data=b""), "was empty")
    assert_refused(
        piped("-", "-o", "-", "--rate", "16000", data=Path("alice.wav").read_bytes()), "s16le"
    )
    assert_refused(piped("meeting.wav", "-o", "o.wav", "--rate", "8000"), "standard input")
    assert_refused(piped("-", "-o", "-", "--pcm", "alaw", "--raw-reference"), "is a WAV file")
    assert_refused(piped("meeting.wav", "-o", "-", "--reference", "bob.wav"), "one voice")


def test_the_filter_in_a_real_pipecat_transport(tiny):
    from pipecat.frames.frames import FilterEnableFrame, InputAudioRawFrame
    from pipecat.tests.utils import SleepFrame, run_test
    from pipecat.transports.base_input import BaseInputTransport
    from pipecat.transports.base_transport import TransportParams

    from streamtse.serve.pipecat_filter import TargetSpeakerFilter

    class Microphone(BaseInputTransport):
        async def start(self, frame):
            await super().start(frame)
            await self.set_transport_ready(frame)

        async def process_frame(self, frame, direction):
            if not isinstance(frame, InputAudioRawFrame):
                return await super().process_frame(frame, direction)
            await self.push_audio_frame(frame)
            return await self._audio_in_queue.join()

    def heard(*first):
        frames = [InputAudioRawFrame(PCM[i : i + 640], 16_000, 1) for i in range(0, len(PCM), 640)]
        settings = {"audio_in_enabled": True, "audio_in_sample_rate": 16_000}
        params = TransportParams(audio_in_filter=TargetSpeakerFilter(tiny, VOICE), **settings)
        sent = [*first, SleepFrame(0.05), *frames, SleepFrame(0.3)]
        frames, _ = asyncio.run(run_test(Microphone(params), frames_to_send=sent))
        audio = [frame.audio for frame in frames if isinstance(frame, InputAudioRawFrame)]
        assert set(map(len, audio)) == {640}
        return b"".join(audio)

    delay = bytes(2 * (8_960 + 256))
    assert heard() == (delay + tiny.extract(PCM, VOICE))[: len(PCM)]
    assert heard(FilterEnableFrame(False)) == (delay + PCM)[: len(PCM)]
    assert tiny.open_streams == 0


def test_the_filter_outlives_a_cancelled_frame(tiny):
    from streamtse.serve.pipecat_filter import TargetSpeakerFilter

    async def main():
        await (only_one := TargetSpeakerFilter(tiny, VOICE)).start(16_000)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(only_one.filter(PCM * 4), 1e-3)
        output = await only_one.filter(PCM)
        await only_one.stop()
        return output

    assert asyncio.run(main())[2 * 9_216 :] == tiny.extract(PCM, VOICE)[: -2 * 9_216]


def test_ray_serve_loses_only_the_clients_of_a_killed_replica(bundle, tiny, monkeypatch, tmp_path):
    monkeypatch.setenv("STREAMTSE_TOKEN", TOKEN)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Without this file, Ray's head node asks cloud metadata services which cloud it is on.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    import ray
    from ray import serve

    from streamtse.serve.ray_app import Arguments, build

    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{(port := free.getsockname()[1])}"
    expected, flush = tiny.extract(PCM, VOICE), json.dumps({"type": "flush"})
    with ExitStack() as opened:
        opened.callback(ray.shutdown)
        local = {"_node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
        ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, **local)
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(build(Arguments(bundle=bundle(), replicas=2, threads=1)))
        lines = [opened.enter_context(call(url, token=TOKEN)) for _ in range(8)]
        for line in lines:
            line.send(PCM[:30_000])
        actors = ray.util.list_named_actors(all_namespaces=True)
        ray.kill(ray.get_actor(**next(x for x in actors if "SERVE_REPLICA" in x["name"])))
        endings = []
        for line in lines:
            with suppress(ConnectionClosed):
                line.send(PCM[30_000:])
                line.send(flush)
            audio, _, code = hear_out(line)
            endings.append(code)
            assert audio == expected if code == 1000 else expected.startswith(audio)
        assert set(endings) == {1000, None}  # Ray's proxy hangs up at once, with no close frame
        with call(url, token=TOKEN) as again:
            for message in (PCM, flush):
                again.send(message)
            assert hear_out(again)[0] == expected


def test_the_microphone_example_plays_all_that_it_hears(home, tiny, monkeypatch):
    spoken = soxr.resample(MIXTURE[:32_000], 16_000, 48_000)
    packets, played = iter(spoken.reshape(-1, 960, 1)), []

    def read(frames):
        for packet in packets:
            return packet, False
        raise KeyboardInterrupt

    device = nullcontext(SimpleNamespace(read=read, write=played.append))
    monkeypatch.setitem(sys.modules, "sounddevice", SimpleNamespace(Stream=lambda *_, **__: device))
    monkeypatch.setattr(sys, "argv", ["microphone.py", "bundle", "alice.wav"])
    runpy.run_path(ROOT / "examples/microphone.py")
    assert set(map(len, played[:-1])) == {960}
    expected = tiny.extract(spoken, VOICE, 48_000)
    np.testing.assert_allclose(np.concatenate(played)[-len(spoken) :], expected, atol=1e-5)


EXAMPLES = {
    f"{page.name}:{index}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if "livekit" not in code  # test_adapters.py runs that one, in LiveKit's own environment
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_python_examples_in_the_docs_run(home, tiny, name):
    played, packets = [], np.array_split(np.frombuffer(PCM, "<i2"), 9)
    names = {"reference": REFERENCE, "packets": packets, "play": played.append}
    with serving(tiny) as url:
        exec(EXAMPLES[name].replace("127.0.0.1:8765", url.removeprefix("http://")), names)
    if "play(" in EXAMPLES[name]:
        assert len(b"".join(map(bytes, played))) == len(PCM)
    else:
        assert names.keys() - {"reference", "packets", "play", "__builtins__"}


def test_importing_the_package_brings_in_no_extra():
    extras = {"torch", "onnxruntime", "asyncio", "starlette", "pydantic", "ray", "pipecat"}
    program = f"import sys, streamtse.cli.main; assert not {extras} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
