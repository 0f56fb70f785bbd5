"""Raw PCM on standard input or output, to sit between ffmpeg or sox commands."""

import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from streamtse.audio import AudioFile, audio_writer
from streamtse.batch.one_file import FileExtractor, check_not_an_input
from streamtse.errors import AudioError, SettingError
from streamtse.runtime.packets import Packets, Pcm
from streamtse.runtime.samples import Samples, check_rate
from streamtse.runtime.voice import Voice

STANDARD = Path("-")
READ_BYTES = 65_536
FILE_MARKS = (b"RIFF", b"RF64", b"fLaC", b"OggS", b"ID3\x03", b"ID3\x04")


class RawFormat(NamedTuple):
    rate: int | None
    channels: int
    pcm: Pcm


def extract_piped(
    files: FileExtractor, mixture: Path, reference: Path, output: Path, raw: RawFormat
) -> None:
    """Either end may still be a file. Output is written as soon as each chunk is ready."""
    options, voice = files.options, Voice.load(reference)
    with ExitStack() as opened:
        if mixture != STANDARD:
            source = opened.enter_context(AudioFile(mixture, options.channel))
            rate, pieces = source.samplerate, source.pieces()
        elif raw.rate is None:
            raise SettingError("Raw PCM does not say its sample rate. Give it, as in --rate 16000.")
        else:
            check_rate(rate := raw.rate)
            pieces = _standard_input(Packets(raw.channels, options.channel, raw.pcm))
        write: Any = partial(_standard_output, Packets(pcm=raw.pcm, as_bytes=True))
        if output != STANDARD:
            check_not_an_input(output, reference)
            write = opened.enter_context(audio_writer(output, rate))
        elif sys.stdout.isatty():
            raise SettingError("Standard output is a terminal. Pipe it on, or name a file with -o.")
        for piece in files.load().extract_pieces(pieces, voice, rate, **options.for_streams()):
            write(piece)


def _standard_input(packets: Packets) -> Iterator[Samples]:
    stdin: Any = sys.stdin.buffer
    start = stdin.read(4)
    if not start:
        raise AudioError("Standard input was empty. Check the command that feeds it.")
    if start in FILE_MARKS:
        raise AudioError(
            "Standard input is an audio file, not raw PCM. Have ffmpeg write -f s16le."
        )
    yield packets.read(start)
    # Ctrl-C is how a live recording ends. It stops the source, and the rest is still written.
    previous = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, previous))
    try:
        yield from map(packets.read, iter(partial(stdin.read1, READ_BYTES), b""))
    finally:
        signal.signal(signal.SIGINT, previous)


def _standard_output(packets: Packets, samples: Samples) -> None:
    sys.stdout.buffer.write(packets.write(samples))
    sys.stdout.buffer.flush()
