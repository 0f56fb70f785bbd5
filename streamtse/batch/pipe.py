"""Extraction with raw PCM on standard input or output, for use between ffmpeg or sox commands."""

import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from streamtse.audio import AudioFile, audio_writer
from streamtse.batch.one_file import FileExtractor
from streamtse.batch.standard_input import read_standard_input
from streamtse.errors import SettingError
from streamtse.io.files import check_outputs
from streamtse.runtime.audio.packets import Packets, Pcm
from streamtse.runtime.audio.samples import Samples, check_rate
from streamtse.runtime.voice import Voice

STANDARD = Path("-")


class RawFormat(NamedTuple):
    """The layout of raw PCM, which has no header to describe it."""

    rate: int | None
    channels: int
    pcm: Pcm


def extract_piped(
    files: FileExtractor, mixture: Path, reference: Path, output: Path, raw: RawFormat
) -> None:
    """Extract when the input, the output or both are pipes. Write each chunk once it is ready."""
    options, voice = files.options, Voice.load(reference)
    with ExitStack() as until_saved, ExitStack() as opened:
        if mixture != STANDARD:
            source = opened.enter_context(AudioFile(mixture, options.channel))
            rate, blocks = source.samplerate, source.pieces()
        elif raw.rate is None:
            raise SettingError("Raw PCM does not say its sample rate. Give it, as in --rate 16000.")
        else:
            check_rate(rate := raw.rate)
            packets = Packets(raw.channels, options.channel, raw.pcm)
            blocks = map(packets.read, read_standard_input(until_saved))
        write: Any = partial(_standard_output, Packets(pcm=raw.pcm, as_bytes=True))
        if output != STANDARD:
            check_outputs([output], [reference, "/dev/stdin"])
            write = opened.enter_context(audio_writer(output, rate))
        elif sys.stdout.isatty():
            raise SettingError("Standard output is a terminal. Pipe it on, or name a file with -o.")
        name = "the input" if mixture == STANDARD else str(mixture)
        for block in files.extract(blocks, voice, rate, name):
            write(block)


def _standard_output(packets: Packets, samples: Samples) -> None:
    sys.stdout.buffer.write(packets.write(samples))
    sys.stdout.buffer.flush()
