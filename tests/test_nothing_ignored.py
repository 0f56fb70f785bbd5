"""A setting either takes effect or is refused, and a hint works wherever the user is."""

import asyncio
import shlex
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from serving import PCM
from support import ROOT, VOICE, cli

from streamtse import BackendError, Extractor, SettingError
from streamtse.extras import install_command


@pytest.mark.parametrize(
    "name", ["late_chunks", "seed", "sample_rate", "activity", "max_attenuation"]
)
def test_a_stream_refuses_what_it_cannot_change(tiny, name):
    with tiny.open(VOICE) as stream, pytest.raises(AttributeError, match="open another stream"):
        setattr(stream, name, 1)


@pytest.mark.parametrize("name", ["threads", "device", "max_streams", "chunk_ms", "backend"])
def test_an_extractor_refuses_what_it_cannot_change(tiny, name):
    with pytest.raises(SettingError, match=f"Extractor.{name} cannot be set"):
        setattr(tiny, name, 1)


def test_an_asyncio_stream_points_to_its_controls(tiny):
    async def main():
        async with await tiny.open_async(VOICE) as live:
            live.bypass = True

    with pytest.raises(AttributeError, match="on its `stream`"):
        asyncio.run(main())


def test_a_subclass_may_have_attributes_of_its_own(tiny):
    class Named(Extractor):
        pass

    (named := Named.from_backend(tiny.backend)).name = "ours"
    assert named.name == "ours"


def test_bypass_refuses_a_string(tiny):
    with tiny.open(VOICE) as stream, pytest.raises(SettingError, match="True or False"):
        stream.bypass = "false"


def test_a_callback_that_would_never_be_awaited_is_refused(quick_starter):
    async def on_enroll(voice):
        pass

    with pytest.raises(SettingError, match="plain function"):
        quick_starter.open(on_enroll=on_enroll)


def test_a_raw_format_is_refused_where_there_is_no_pipe():
    result = cli("extract", "call.wav", "--reference", "a.wav", "-o", "b.wav", "--pcm", "mulaw")
    assert result.exit_code == 1
    assert "--pcm goes with standard input or output" in result.output


def test_the_pipecat_filter_takes_early_settings_and_refuses_unknown_ones(tiny):
    from pipecat.frames.frames import FilterUpdateSettingsFrame

    from streamtse.serve.pipecat_filter import TargetSpeakerFilter

    only_one = TargetSpeakerFilter(tiny, VOICE)

    async def main():
        await only_one.process_frame(FilterUpdateSettingsFrame({"max_attenuation_db": 0}))
        with pytest.raises(SettingError, match="no setting 'voice'"):
            await only_one.process_frame(FilterUpdateSettingsFrame({"voice": VOICE}))
        await only_one.start(16_000)
        output = await only_one.filter(PCM)
        await only_one.stop()
        return output

    assert asyncio.run(main())[2 * 9_216 :] == PCM[: -2 * 9_216]
    with pytest.raises(AttributeError, match="another filter"):
        only_one.voice = VOICE


@pytest.mark.parametrize("extra", ["cpu", "gpu", "onnx-gpu", "gentse"])
def test_a_hint_names_the_packages_of_its_extra(extra):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    lines = extras[extra] + extras.get({"gentse": "export", "cpu": "serve"}.get(extra), [])
    expected = {Requirement(line) for line in lines if not line.startswith("streamtse")}
    pip, install, *packages = shlex.split(install_command(extra))
    assert (pip, install, set(map(Requirement, packages))) == ("pip", "install", expected)


def test_a_missing_runtime_is_named_with_a_command_that_works_anywhere(bundle, monkeypatch):
    folder = bundle()
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(BackendError, match=r'pip install .*"onnxruntime>='):
        Extractor(folder)
    monkeypatch.setattr(metadata, "requires", lambda _: None)
    with pytest.raises(BackendError, match=r'pip install "\.\[cpu\]"'):
        Extractor(folder)
