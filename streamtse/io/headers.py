"""What a file's own structure says about its audio, where FFmpeg does not look or does not tell."""

import io
import re
import struct
from typing import IO, NamedTuple

# A program that writes to a pipe cannot go back, so it states a length near 2 or 4 GiB.
LEAST_PLACEHOLDER = 0x7F00_0000
MAX_CHUNKS, MAX_PADDING_BYTES, MAX_SEARCHED_BYTES = 1_000, 4_096, 2**20
OGG_HEADER_BYTES = 27
ID3V1_BYTES, ID3V2_HEADER_BYTES, APE_HEADER_BYTES = 128, 10, 32
OPUS_RATES = (8_000, 12_000, 16_000, 24_000, 48_000)


class WavLength(NamedTuple):
    """How the length in a WAV file's header compares with the file."""

    stale: bool = False  # The samples go on to the end of the file, whatever the header says.
    missing_bytes: int = 0  # The file ends this far short of the stated length.
    joined_bytes: int = 0  # A second WAV file of this size follows the first.


def read_at(file: IO[bytes], offset: int, count: int) -> bytes:
    """Read from anywhere in a file without moving its position, which FFmpeg relies on."""
    position = file.tell()
    file.seek(offset)
    data = file.read(count)
    file.seek(position)
    return data


def file_size(file: IO[bytes]) -> int:
    """Return the size of a file in bytes, without moving its position."""
    position, size = file.tell(), file.seek(0, io.SEEK_END)
    file.seek(position)
    return size


def wav_data(file: IO[bytes]) -> tuple[int, int] | None:
    """Return where a WAV file's samples start and their stated size, or None for other files."""
    head, offset = read_at(file, 0, 36), 12
    if head[:4] not in (b"RIFF", b"RF64") or head[8:12] != b"WAVE":
        return None
    for _ in range(MAX_CHUNKS):
        if len(header := read_at(file, offset, 8)) < 8:
            break
        name, size = struct.unpack("<4sI", header)
        if name == b"data":
            is_rf64 = head[12:16] == b"ds64"
            return offset + 8, int.from_bytes(head[28:36], "little") if is_rf64 else size
        offset += 8 + size + size % 2
    return None


def wav_length(file: IO[bytes]) -> WavLength:
    """Compare a WAV file's stated length with its contents. Other files have no faults here."""
    if not (data := wav_data(file)):
        return WavLength()
    start, stated = data
    rest = file_size(file) - start - stated
    if rest < 0:
        placeholder = LEAST_PLACEHOLDER <= stated < 2**32 or stated >= 2**62
        return WavLength(stale=True) if placeholder else WavLength(missing_bytes=-rest)
    offset = start + stated
    for _ in range(MAX_CHUNKS):
        following = read_at(file, offset, min(rest, MAX_PADDING_BYTES))
        if rest < MAX_PADDING_BYTES and (rest < 8 or not any(following)):
            break
        if offset % 2 and not following[0]:  # Only some writers pad a chunk of odd size.
            offset, rest, following = offset + 1, rest - 1, following[1:]
        if following[:4] in (b"RIFF", b"RF64") and following[8:12] == b"WAVE":
            return WavLength(joined_bytes=rest)
        size = 8 + int.from_bytes(following[4:8], "little")
        # A LIST chunk is known by name, since one that has been cut short is still not audio.
        is_chunk = re.match(rb"[\w ]{4}", following) and size <= rest + 1
        if not (size := size if is_chunk or following[:4] == b"LIST" else tag_bytes(following)):
            return WavLength(stale=offset - start - stated <= 1)
        offset, rest = offset + size, max(rest - size, 0)
    return WavLength()


def aiff_bytes_after(file: IO[bytes]) -> int:
    """Return how far an AIFF file goes on after its stated end, unless only a tag follows."""
    head = read_at(file, 0, 8)
    end = 8 + int.from_bytes(head[4:], "big")
    if head[:4] != b"FORM" or end == 8 or tag_bytes(read_at(file, end, APE_HEADER_BYTES)):
        return 0
    return rest if (rest := file_size(file) - end) > MAX_PADDING_BYTES else 0


def tag_bytes(data: bytes) -> int:
    """Return the size of the ID3 or APE tag that `data` starts with, or 0 if there is none."""
    if match := re.match(rb"ID3[\2-\4]\0.([\0-\x7f]{4})", data, re.DOTALL):
        return ID3V2_HEADER_BYTES + sum(x << 7 * i for i, x in enumerate(reversed(match[1])))
    if data.startswith(b"APETAGEX"):
        return APE_HEADER_BYTES + int.from_bytes(data[12:16], "little")
    return ID3V1_BYTES if data.startswith(b"TAG") else 0


def find_frame(file: IO[bytes], offset: int, frame: bytes) -> tuple[int, int]:
    """Return where a frame lies at or after `offset`, and how much before it is not a tag."""
    while size := tag_bytes(here := read_at(file, offset, APE_HEADER_BYTES)):
        offset += size
    if here[: len(frame)] == frame[: len(here)]:
        return offset, 0
    distance = read_at(file, offset, MAX_SEARCHED_BYTES).find(frame[:APE_HEADER_BYTES])
    distance = MAX_SEARCHED_BYTES if distance < 0 else distance
    return offset + distance, distance


def opus_rate(header: bytes) -> int:
    """Return the lowest Opus rate that holds what was encoded. FFmpeg always decodes at 48 kHz."""
    original = int.from_bytes(header[12:16], "little")
    return next((rate for rate in OPUS_RATES if 0 < original <= rate), OPUS_RATES[-1])


def ogg_starts_at(file: IO[bytes], position: int) -> bool:
    """Say whether only header pages, which have no timestamp, come before `position`."""
    offset = 0
    while offset < position:
        timestamp = int.from_bytes(read_at(file, offset + 6, 8), "little", signed=True)
        if timestamp > 0 or (end := _ogg_page_end(file, offset)) == offset:
            return False
        offset = end
    return True


def ogg_pages_follow(file: IO[bytes], earlier: int, later: int) -> bool:
    """Say whether the pages at these positions are consecutive pages of one stream."""
    first, second = (read_at(file, position + 14, 8) for position in (earlier, later))
    numbers = [int.from_bytes(page[4:], "little") for page in (first, second)]
    return first[:4] == second[:4] and numbers[1] == numbers[0] + 1


def ogg_bytes_after(file: IO[bytes], position: int) -> int:
    """Return how many bytes follow the page at `position`, unless they are one unfinished page.

    That is how an interrupted recording ends, and all that it holds has then been read.
    """
    end, size = _ogg_page_end(file, position), file_size(file)
    return 0 if end == position or _ogg_page_end(file, end) > size else size - end


def _ogg_page_end(file: IO[bytes], position: int) -> int:
    """Return where the page at `position` ends, or `position` itself if there is no page."""
    page = read_at(file, position, OGG_HEADER_BYTES + 255)
    if page[:4] != b"OggS" or len(page) < OGG_HEADER_BYTES:
        return position
    segments = page[OGG_HEADER_BYTES - 1]
    return position + OGG_HEADER_BYTES + segments + sum(page[OGG_HEADER_BYTES:][:segments])
