"""Sends a recording through LiveKit Agents' own audio input, with no server.

It runs in the environment that `make test` makes for LiveKit. test_adapters.py checks the results.
"""

import asyncio
import sys
from types import SimpleNamespace

import numpy as np
from livekit import rtc
from livekit.agents import AgentSession, room_io

from streamtse import Extractor
from streamtse.serve.livekit_processor import TargetSpeakerProcessor


def frames(samples, rate, channels=1):
    size = rate // 20
    for part in samples[: len(samples) // size * size].reshape(-1, size):
        yield rtc.AudioFrame(part.repeat(channels).tobytes(), rate, channels, size)


def joined(frames):
    return np.concatenate([np.frombuffer(frame.data, np.int16) for frame in frames])


async def through_an_agents_input(processor, samples):
    """What an agent hears of a participant's microphone."""
    off = dict.fromkeys(["audio_output", "text_output", "text_input"], False)
    audio = room_io.AudioInputOptions(noise_cancellation=processor, pre_connect_audio=False)
    room, options = rtc.Room(), room_io.RoomOptions(audio_input=audio, **off)
    await (io := room_io.RoomIO(AgentSession(), room, options=options)).start()
    source = rtc.AudioSource(audio.sample_rate, 1, queue_size_ms=0)
    track = rtc.LocalAudioTrack.create_audio_track("microphone", source)
    # A server would announce these.
    caller = SimpleNamespace(identity="caller", track_publications={})
    publication = SimpleNamespace(
        sid="1", source=rtc.TrackSource.SOURCE_MICROPHONE, audio_features=[], track=track
    )
    io.audio_input.set_participant("caller")
    room.emit("track_subscribed", track, publication, caller)
    heard = []
    for frame in frames(samples, audio.sample_rate):
        for part in np.frombuffer(frame.data, np.int16).reshape(5, -1):  # a source takes 10 ms
            await source.capture_frame(
                rtc.AudioFrame(part.tobytes(), frame.sample_rate, 1, len(part))
            )
        heard.append(await anext(io.audio_input))
    await io.aclose()
    await source.aclose()
    return joined(heard)


async def main(path):
    given, extractor = np.load(path), Extractor(chunk_ms=80, threads=1)
    voices = []
    processor = TargetSpeakerProcessor(extractor, on_enroll=voices.append)
    heard = await through_an_agents_input(processor, given["call"])
    assert (voices, extractor.open_streams) == ([processor.voice], 0)

    # Audio from before the agent connected has the client's own format.
    processor.voice = None
    before = joined(map(processor._process, frames(given["before"], 48_000, channels=2)))
    after = joined(map(processor._process, frames(given["after"], 24_000)))
    processor.enabled = False
    assert extractor.open_streams == 0
    np.savez(path, heard=heard, before=before, after=after)


asyncio.run(asyncio.wait_for(main(sys.argv[1]), 120))
