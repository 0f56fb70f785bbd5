"""Reads raw PCM from standard input, until the source ends or a signal stops the recording."""

import os
import select
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from streamtse.errors import AudioError
from streamtse.io.signatures import SIGNATURE_BYTES, file_kind
from streamtse.runtime.audio import g711

READ_BYTES, PROBE_BYTES = 65_536, 16_384
# PCM may start like one of these frames by chance, so FFmpeg must confirm the format.
FRAME_SIGNATURES = {
    rb"\xff[\xe2-\xe5\xf2-\xf5\xfa-\xfd]": "an MP3",
    rb"\xff[\xf0\xf1\xf8\xf9]": "an AAC",
    rb"\x0b\x77": "an AC-3",
    rb"\x47\x40|\x00\x00\x01\xba": "an MPEG",
}
# After SIGTERM or SIGHUP, the source's buffered audio is read for this long, up to this size.
DRAIN_SECONDS, DRAIN_BYTES = 0.5, 2**20


def read_standard_input(until_saved: ExitStack, pcm: str) -> Iterator[bytes]:
    """Yield bytes as they arrive, and refuse input that is an encoded audio file.

    Until `until_saved` is closed, a signal ends the input and not the process, so the output can
    still be saved.
    """
    stdin: Any = sys.stdin.buffer
    start = stdin.read(SIGNATURE_BYTES)
    if not start:
        raise AudioError("Standard input was empty. Check the command that feeds it.")
    # A quiet telephone line often starts like a frame, and a probe would hold up two seconds of it.
    framed = None if pcm in g711.SUBTYPES else file_kind(start, FRAME_SIGNATURES)
    if (kind := file_kind(start)) is None and framed:
        from streamtse.io.decoding import is_recording

        start += stdin.read(PROBE_BYTES)
        kind = framed if is_recording(start) else None
    if kind:
        raise AudioError(
            f"Standard input is {kind} file, not raw PCM. Name the file in place of -, or have "
            f"ffmpeg write -f {pcm}."
        )
    drained = _end_on_signals(until_saved)
    yield start
    yield from iter(partial(stdin.read1, READ_BYTES), b"")
    yield bytes(drained)


def _end_on_signals(stack: ExitStack) -> bytearray:
    """Make signals end the input and not the process.

    The returned buffer receives any bytes that the signal handler drains from standard input.
    """
    drained, interrupt = bytearray(), signal.getsignal(signal.SIGINT)
    endings = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]

    def wait_for_source(*_: object) -> None:
        """Ctrl-C reaches the source as well, which then ends the input. A second one aborts."""
        signal.signal(signal.SIGINT, interrupt)

    def end_input(*_: object) -> None:
        """These signals may not have reached the source, so the input is ended here."""
        for number in endings:  # A closed terminal or a service manager sends more than one.
            signal.signal(number, signal.SIG_IGN)
        descriptor, deadline = sys.stdin.fileno(), time.monotonic() + DRAIN_SECONDS
        while (left := deadline - time.monotonic()) > 0 and len(drained) < DRAIN_BYTES:
            ready = select.select([descriptor], [], [], left)[0]
            if not (data := ready and os.read(descriptor, READ_BYTES)):
                break
            drained.extend(data)
        # Python repeats the read that the signal interrupted, which now finds the end.
        nothing = os.open(os.devnull, os.O_RDONLY)
        os.dup2(nothing, descriptor)
        os.close(nothing)

    for number, handler in [(signal.SIGINT, wait_for_source), *((x, end_input) for x in endings)]:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            stack.callback(signal.signal, number, signal.signal(number, handler))
    return drained
