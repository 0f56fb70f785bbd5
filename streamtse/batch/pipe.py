"""Extraction with raw PCM on standard input or output, for use between ffmpeg or sox commands."""

import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from streamtse.audio import AudioFile, audio_writer
from streamtse.batch.one_file import FileExtractor
from streamtse.batch.standard_input import read_standard_input
from streamtse.errors import AudioError, SettingError
from streamtse.io.files import check_outputs
from streamtse.io.signatures import file_kind
from streamtse.runtime.audio import g711
from streamtse.runtime.audio.packets import Packets, Pcm, rate_or_default
from streamtse.runtime.audio.samples import Samples
from streamtse.runtime.voice import Voice

STANDARD = Path("-")


class RawFormat(NamedTuple):
    """The layout of raw PCM, which has no header to describe it."""

    rate: int | None
    channels: int
    pcm: Pcm
    reference: bool = False  # whether the reference has this layout too


def extract_piped(
    files: FileExtractor, mixture: Path, reference: Path, output: Path, raw: RawFormat
) -> None:
    """Extract when the input, the output or both are pipes. Write each chunk once it is ready."""
    options = files.options
    if mixture == STANDARD and raw.rate is None and raw.pcm not in g711.SUBTYPES:
        raise SettingError("Raw PCM does not say its sample rate. Give it, as in --rate 16000.")
    voice = _raw_voice(reference, raw, options.channel) if raw.reference else Voice.load(reference)
    with ExitStack() as until_saved, ExitStack() as opened:
        if mixture != STANDARD:
            source = opened.enter_context(AudioFile(mixture, options.channel))
            rate, blocks = source.samplerate, source.pieces()
        else:
            rate = rate_or_default(raw.rate, raw.pcm)
            packets = Packets(raw.channels, options.channel, raw.pcm)
            blocks = map(packets.read, read_standard_input(until_saved, raw.pcm))
        write: Any = partial(_standard_output, Packets(pcm=raw.pcm, as_bytes=True))
        if output != STANDARD:
            check_outputs([output], [reference, "/dev/stdin"])
            write = opened.enter_context(audio_writer(output, rate))
        elif sys.stdout.isatty():
            raise SettingError("Standard output is a terminal. Pipe it on, or name a file with -o.")
        name = "the input" if mixture == STANDARD else str(mixture)
        for block in files.extract(blocks, voice, rate, name):
            write(block)


def _raw_voice(path: Path, raw: RawFormat, channel: int | None) -> Voice:
    if not path.is_file() or not path.stat().st_size:
        raise AudioError(f"{path} is missing or empty. Check the path.")
    data = memoryview(np.memmap(path, mode="r"))  # mapped, as it may be of any size
    if kind := file_kind(data):
        raise AudioError(f"{path} is {kind} file, not raw PCM. Leave out --raw-reference.")
    return Voice(data, raw.rate, channels=raw.channels, channel=channel, pcm=raw.pcm)


def _standard_output(packets: Packets, samples: Samples) -> None:
    sys.stdout.buffer.write(packets.write(samples))
    sys.stdout.buffer.flush()
