"""Makes recordings in the formats that people have."""

import io

import av
import numpy as np
import soundfile

# For each kind of file: FFmpeg's muxer and encoder.
KINDS = {
    "m4a": ("ipod", "aac"),
    "mp4": ("mp4", "aac"),
    "webm": ("webm", "libopus"),
    "oga": ("ogg", "flac"),
    "opus": ("ogg", "libopus"),
    "mp3": ("mp3", "libmp3lame"),
    "aac": ("adts", "aac"),
    "flac": ("flac", "flac"),
    "wav": ("wav", "pcm_s16le"),
    "aiff": ("aiff", "pcm_s16be"),
}


class Pipe:
    """A destination in which a muxer cannot go back to state the length."""

    def __init__(self, file):
        self.write = file.write


def encoded(samples, kind, rate=16_000, piped=False, times=lambda start: start):
    """Return a mono file. `times` maps a packet's first sample to the one that it is stamped as."""
    file = io.BytesIO()
    if kind == "ogg":  # PyAV's wheels have no Vorbis encoder for mono.
        soundfile.write(file, samples, rate, format="OGG")
        return file.getvalue()
    muxer, codec = KINDS[kind]
    with av.open(Pipe(file) if piped else file, "w", muxer) as container:
        pictures = container.add_stream("mpeg4", 1, width=16, height=16) if kind == "mp4" else None
        stream = container.add_stream(codec, rate, layout="mono")
        if kind == "mp3":  # A variable bit rate, as from `-q:a 4`.
            stream.codec_context.options = {"flags": "+qscale", "global_quality": "472"}
        if pictures:
            picture = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            container.mux(pictures.encode(picture) + pictures.encode(None))
        frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        for packet in stream.encode(frame) + stream.encode(None):
            packet.pts = packet.dts = times(packet.pts)
            container.mux(packet)
    return file.getvalue()
