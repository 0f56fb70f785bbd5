"""Decodes a recording with PyAV, and accounts for any of it that cannot be decoded.

FFmpeg plays what it can and skips the rest. Here, a recording comes out whole and in step, or
the error says how much is missing.
"""

import io
import itertools
import math
import warnings
from collections import deque
from collections.abc import Iterator
from typing import IO, Any

import av
import numpy as np

from streamtse.errors import AudioError
from streamtse.io import headers
from streamtse.runtime.audio.samples import Samples, check_rate

# FFmpeg's names for containers that hold their own audio. A playlist or a concat file names other
# files or addresses instead, so it is refused before its demuxer runs.
LOSSLESS = ("flac", "aiff", "w64", "caf", "au", "nistsphere", "wv", "ape")
# These give each packet a time, so a recorder may leave a gap where there was no sound.
TIMED = ("mov", "matroska", "asf", "avi", "flv")
OTHERS = ("wav", "ogg", "mp3", "aac", "ac3", "eac3", "amr", "voc", "ircam", "mpeg", "mpegts")
OPTIONS = {
    "format_whitelist": ",".join(LOSSLESS + TIMED + OTHERS),
    "protocol_whitelist": "none",
    "max_pixels": "1",  # Opening a file would otherwise decode its pictures, of any size.
    "max_probe_packets": "1",  # Searching a WAV file for other codecs takes longer than reading it.
}
SURE_PROBE_SCORE = 26  # FFmpeg calls anything lower a guess.
# Smaller sizes cost more calls. Larger ones make a short WAV file slow to open.
WAV_PACKET_BYTES = BLOCK_SAMPLES = 2**15
# A bad frame or two is replaced by silence, up to this much in a file. More is an error.
MAX_CONCEALED_SECONDS = 0.1
MAX_PAUSE_SECONDS = 3_600
# How far the timestamps of a sound file may stray from its count of samples.
JITTER_SECONDS, VORBIS_JITTER_SECONDS, TIMED_JITTER_SECONDS = 0.015, 0.05, 0.1
# Lossy encoders state a length that may include their delay and padding.
PADDING_SECONDS = 0.25
# Matroska's own headers between two packets are far smaller than this.
MAX_OVERHEAD_BYTES = 512
# A damaged header can make FFmpeg seek to an offset that Python's file refuses.
READ_ERRORS = (av.FFmpegError, OSError, ValueError, OverflowError)
FORMATS_CURE = "Give a whole audio or video file, such as WAV, FLAC, MP3, Ogg, M4A, MP4 or WebM."
REPAIR_CURE = "Copy it again, or keep what is left with `ffmpeg -i FILE repaired.wav`."

Block = tuple[Samples, int]  # Samples of shape [frames, channels], and their rate.


def is_recording(start: bytes) -> bool:
    """Say whether these bytes are surely the start of an audio or video file."""
    try:
        with av.open(io.BytesIO(start), "r", options=OPTIONS) as container:
            return container.probe_score >= SURE_PROBE_SCORE
    except av.FFmpegError:
        return False


class Decoder:
    """The main audio track of one file, read once from start to end."""

    def __init__(self, file: IO[bytes], label: str) -> None:
        self._file, self._label, self._wav = file, label, headers.wav_length(file)
        self._position = 0.0  # Seconds given out so far, including any silence that was put in.
        self._concealed = 0.0
        self._decoded_bytes = self._failed_bytes = self._skipped_bytes = 0
        self._end = 0  # Where the last packet ended, in the formats for which that is followed.
        self._last_packets: dict[int, av.Packet] = {}  # Of each Matroska track.
        # Where Ogg pages start: the first one with audio, and the latest few. FFmpeg's timestamps
        # show a lost page only at the second page after it.
        self._first_page, self._pages = 0, deque[int](maxlen=3)
        options = OPTIONS | {"max_size": str(WAV_PACKET_BYTES)}
        options["ignore_length"] = str(int(self._wav.stale))
        try:
            self._container = av.open(file, "r", options=options)
        except READ_ERRORS as error:
            raise AudioError(
                f"Cannot decode {label}: it is not a recording, or its header is damaged. "
                f"{FORMATS_CURE}"
            ) from error
        stream: Any = self._container.streams.best("audio")
        if stream is None or stream.codec_context is None:
            self.close()
            raise AudioError(f"Cannot decode {label}: it has no audio track. {FORMATS_CURE}")
        self._stream, self._format = stream, self._container.format.name.partition(",")[0]
        self.codec: str = stream.codec_context.name
        self.sample_format = ""  # FFmpeg's name for it, known after the first block.
        self.comment = self._container.metadata.get("comment", "")
        is_opus = self.codec == "opus"
        self.original_rate = is_opus and headers.opus_rate(stream.codec_context.extradata or b"")
        # A recording of a broadcast starts late, and these formats count their length from zero.
        start = stream.start_time if self._format in ("ogg", "matroska") else 0
        self._late = max(float((start or 0) * stream.time_base), 0.0)
        self._codec = stream.codec_context
        if self.codec in ("flac", "wavpack", "ape"):
            self._codec.options = {"err_detect": "crccheck+explode"}
        if headers.read_at(file, 0, 4) == b"RIFX" and self.codec.endswith("le"):
            # FFmpeg reads the header of a big-endian WAV file, but not its samples, as such.
            self._codec = av.CodecContext.create(self.codec[:-2] + "be", "r")
            self._codec.sample_rate = stream.codec_context.sample_rate
            self._codec.layout = stream.codec_context.layout

    def close(self) -> None:
        """Close the recording."""
        self._container.close()

    @property
    def stated_seconds(self) -> float | None:
        """The length that the file gives, or None if FFmpeg could only guess it."""
        guessed = self._container.duration_estimation_method == "bitrate"
        if (guessed and self._format != "wav") or self._wav.stale:
            return None
        if self._format == "ogg" and len(self._pages) < 2:  # A late start shows only after this.
            return None
        if self._stream.duration:
            return float(self._stream.duration * self._stream.time_base) - self._late
        duration = self._container.duration
        return duration / av.time_base - self._late if duration else None

    def blocks(self) -> Iterator[Block]:
        """Yield the samples in blocks of bounded size. Joined files may change rate or channels."""
        if self._wav.joined_bytes:
            seconds = self._wav.joined_bytes * 8 / (self._stream.codec_context.bit_rate or 1)
            raise AudioError(
                f"Cannot decode {self._label}: another WAV file follows the first, and about "
                f"{seconds:.1f} s could not be read. Join them with sox or ffmpeg instead."
            )
        # Converting each small frame on its own would take longer than decoding it.
        waiting, form = av.AudioFifo(), None
        for frame, silence in self._frames():
            rate, channels = frame.sample_rate, frame.layout.nb_channels
            if silence or form != (rate, frame.layout.name, frame.format.name):
                yield from _drain(waiting)
                waiting, form = av.AudioFifo(), (rate, frame.layout.name, frame.format.name)
                self.sample_format = self.sample_format or frame.format.name
                check_rate(rate)
                for left in range(silence, 0, -(most := BLOCK_SAMPLES // channels)):
                    yield np.zeros((min(left, most), channels), np.float32), rate
            frame.pts = None
            waiting.write(frame)
            if waiting.samples * channels >= BLOCK_SAMPLES:
                yield from _drain(waiting)
        yield from _drain(waiting)
        self._check_ends()

    def _frames(self) -> Iterator[tuple[av.AudioFrame, int]]:
        """Yield each frame, with the samples of silence before it that keep it in step."""
        jitter = VORBIS_JITTER_SECONDS if self.codec == "vorbis" else JITTER_SECONDS
        jitter = TIMED_JITTER_SECONDS if self._format in TIMED else jitter
        # These have no timestamps of their own: FFmpeg counts the packets that it finds.
        counted, origin = self._format in ("mp3", "aac", "ac3", "eac3", "wav"), None
        for packet in self._packets():
            try:
                frames = self._codec.decode(packet)
            except av.FFmpegError:
                self._failed_bytes += packet.size
                continue
            self._decoded_bytes += packet.size
            for frame in frames:
                gap = 0.0
                if not counted and (time := frame.time) is not None:
                    if origin is None or time - origin < self._position - PADDING_SECONDS:
                        origin = time - self._position  # Each of two joined files starts at zero.
                    gap = time - origin - self._position
                    gap = gap if gap > jitter else 0.0
                if gap and len(self._pages) == 2 and self._ogg_is_intact():
                    # FFmpeg puts the first page at zero even if the broadcast began hours before.
                    origin, self._late, gap = (origin or 0) + gap, gap, 0.0
                silence = 0
                if gap or self._failed_bytes:
                    silence = round(self._account_for(gap, counted) * frame.sample_rate)
                self._position += (silence + frame.samples) / frame.sample_rate
                self._skipped_bytes = 0
                yield frame, silence
        if (seconds := self._seconds_in(self._failed_bytes)) > PADDING_SECONDS:
            raise self._damaged(seconds)

    def _account_for(self, gap: float, counted: bool) -> float:
        """Return the seconds of silence that stand in for a gap, or refuse it as too much lost."""
        failed, self._failed_bytes = self._failed_bytes, 0
        skipped = self._format == "matroska" and self._skipped_bytes > MAX_OVERHEAD_BYTES
        may_pause = self._format in TIMED or self._ogg_is_intact()
        room = min(MAX_PAUSE_SECONDS, (self.stated_seconds or math.inf) - self._position)
        if may_pause and not (failed or skipped) and gap <= room:
            return gap
        lost = gap if gap and not counted else self._seconds_in(failed)
        self._concealed += lost
        if self._concealed > MAX_CONCEALED_SECONDS:
            raise self._damaged(self._concealed)
        warnings.warn(
            f"{self._label} is damaged at {self._position:.2f} s. Silence stands in for "
            f"{lost * 1000:.0f} ms of it.",
            stacklevel=1,
        )
        return lost

    def _ogg_is_intact(self) -> bool:
        """Say whether this is an Ogg file in which no page is missing just before this one."""
        pairs = itertools.pairwise(self._pages)
        return bool(self._pages) and all(headers.ogg_pages_follow(self._file, *x) for x in pairs)

    def _packets(self) -> Iterator[av.Packet]:
        """Yield the track's packets, noting where they lie in the file."""
        index, tag_left = self._stream.index, 0
        for packet in self._demux():
            if self._format == "matroska" and packet.pos is not None:
                self._skipped_bytes += max(packet.pos - self._end, 0)
                self._end = max(self._end, packet.pos) + packet.size
                self._last_packets[packet.stream_index] = packet
            if not packet.size or packet.stream_index != index:
                continue
            if self._format == "mp3" and (tag_left or memoryview(packet)[0] != 0xFF):
                data, tag_left = _after_tags(bytes(packet), tag_left)
                if not data:
                    continue
                packet = av.Packet(data)
            elif self._format == "aac":  # Its demuxer passes over damage without a word.
                start = self._end or packet.pos or 0
                start, skipped = headers.find_frame(self._file, start, bytes(packet))
                self._end, self._failed_bytes = start + packet.size, self._failed_bytes + skipped
            elif self._format == "ogg" and packet.pos and packet.pos not in self._pages:
                self._pages.append(packet.pos)
                self._first_page = self._first_page or packet.pos
            yield packet
        yield av.Packet()  # An empty packet drains the decoder.

    def _demux(self) -> Iterator[av.Packet]:
        # A gap or an early end in Matroska can be judged only by all of its tracks together.
        streams = [] if self._format == "matroska" else [self._stream]
        try:
            yield from self._container.demux(*streams)
        except (*READ_ERRORS, IndexError) as error:  # IndexError: a track appeared midway.
            unread = headers.file_size(self._file) - self._decoded_bytes
            raise self._damaged(self._seconds_in(unread), "damaged or changes format") from error

    def _check_ends(self) -> None:
        """Refuse a file whose start or end was not read, as that leaves no gap to notice."""
        last_of_each_track = self._last_packets.values()
        stated, missing, allowed = self.stated_seconds or 0, 0.0, PADDING_SECONDS
        if self._format == "wav":
            missing, allowed = self._seconds_in(self._wav.missing_bytes), MAX_CONCEALED_SECONDS
        elif self._format in LOSSLESS:
            missing, allowed = stated - self._position, JITTER_SECONDS
            missing = max(missing, self._seconds_in(headers.aiff_bytes_after(self._file)))
        elif self._format in ("mp3", "mov"):
            missing = stated - self._position
        elif self._format == "matroska" and stated:
            ends = [((x.pts or 0) + (x.duration or 0)) * x.time_base for x in last_of_each_track]
            missing = self._late + stated - float(max(ends, default=0))
        elif self._format == "matroska" and len(last_of_each_track) == 1:  # It was written live.
            missing = self._seconds_in(headers.file_size(self._file) - self._end)
        elif self._pages:
            missing, streams = stated - self._position, self._container.streams
            if sum(not x.disposition & x.disposition.attached_pic for x in streams) == 1:
                if not headers.ogg_starts_at(self._file, self._first_page):
                    raise self._damaged(max(self._late, missing), at=0)
                unread = headers.ogg_bytes_after(self._file, self._pages[-1])
                missing = max(missing, self._seconds_in(unread))
        if missing > allowed:
            raise self._damaged(missing, "cut short or damaged")

    def _seconds_in(self, count: int) -> float:
        """Estimate how long this many bytes last, by the bit rate so far."""
        if self._position and self._decoded_bytes:
            return count * self._position / self._decoded_bytes
        return count * 8 / (self._stream.codec_context.bit_rate or 128_000)

    def _damaged(self, seconds: float, fault: str = "damaged", at: float = math.inf) -> AudioError:
        at = min(at, self._position)
        return AudioError(
            f"Cannot decode {self._label}: it is {fault} at {at:.1f} s, and about "
            f"{seconds:.2f} s could not be read. {REPAIR_CURE}"
        )


def _after_tags(data: bytes, tag_left: int) -> tuple[bytes, int]:
    """Drop the tags between two joined MP3 files. Also return how much of a tag is still to come.

    A tag with a picture in it spans many packets, some of which look like audio.
    """
    while tag_left := tag_left or headers.tag_bytes(data):
        if tag_left >= len(data):
            return b"", tag_left - len(data)
        data, tag_left = data[tag_left:], 0
    return data, 0


def _drain(waiting: av.AudioFifo) -> Iterator[Block]:
    """Yield all that is waiting as one block of floats, with a full scale of 1."""
    if not waiting.samples or not (frame := waiting.read()):
        return
    array: Any = frame.to_ndarray()
    array = array.T if frame.format.is_planar else array.reshape(frame.samples, -1)
    if array.dtype.kind == "f":
        yield array, frame.sample_rate
        return
    scale = 2.0 ** (1 - 8 * array.itemsize)
    samples = np.multiply(array, scale, dtype=np.float32)
    yield samples - 1 if array.dtype.kind == "u" else samples, frame.sample_rate
