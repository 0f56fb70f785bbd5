"""A target speaker, as a few seconds of their speech."""

import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from streamtse.audio import AudioFile
from streamtse.chunking import MEL_HOP, SAMPLE_RATE
from streamtse.errors import AudioError, VoiceError
from streamtse.io.signatures import file_kind
from streamtse.runtime.audio.dc_offset import OffsetRemover
from streamtse.runtime.audio.packets import Packets, rate_or_default
from streamtse.runtime.audio.resampling import Resampler
from streamtse.runtime.audio.samples import NOTHING, Samples
from streamtse.runtime.audio.types import Audio, AudioFormat

FORMAT_VERSION = 1
LABEL = "streamtse voice, format {}, {} samples"
MIN_SECONDS, KEPT_SECONDS, MAX_SECONDS = 1, 5, 3600
MIN_SOUND_SECONDS = 0.4
SILENT_RMS = 1e-4
# A hop counts as sound if it is within 30 dB of the loud ones.
SOUND_RATIO = 0.03
# Quiet hops this near to sound are kept, so pauses of up to twice this stay whole.
MARGIN_HOPS = 8
# Speech swings by tens of decibels. Hiss, hum and tones stay within this ratio.
STEADY_RATIO = 1.5
# A reference with more hops than this (30 s) is read twice, rather than held in memory.
HELD_HOPS = 30 * SAMPLE_RATE // MEL_HOP
CURE = f"Give about {KEPT_SECONDS} s of the person speaking alone."


class Voice:
    """A target speaker's reference: up to 5 s of their speech, chosen from a recording.

    Make one from samples or raw PCM, or from a file with `load`. It holds audio, and not a model's
    caches, so it works with every bundle.
    """

    def __init__(
        self,
        reference: Audio,
        sample_rate: int | None = None,
        *,
        max_seconds: float = MAX_SECONDS,
        **form: Unpack[AudioFormat],
    ) -> None:
        if isinstance(reference, str | os.PathLike) or hasattr(reference, "read"):
            raise VoiceError(
                "Expected samples, but got a file. Use `Voice.load(path)` to read a voice from one."
            )
        if kind := file_kind(reference):
            raise VoiceError(
                f"The reference is {kind} file, not raw PCM. Read it as a file, with `Voice.load`."
            )
        sample_rate = rate_or_default(sample_rate, form.get("pcm", "s16le"))

        def read() -> Iterator[Samples]:
            return Packets(**form).read_in_pieces(reference)

        self._hold(_enrol(read(), read, sample_rate, max_seconds))

    def _hold(self, samples: Samples) -> None:
        self._samples = samples
        self._samples.flags.writeable = False

    @property
    def samples(self) -> Samples:
        """The speech that was kept, at 16 kHz. It cannot change, as extractors cache its state."""
        return self._samples

    # A pickle of an earlier release has the same state.
    def __getstate__(self) -> dict[str, Samples]:
        return {"samples": self._samples}

    def __setstate__(self, state: dict[str, Samples]) -> None:
        self._hold(state["samples"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a float WAV file with a label, under any name."""
        from streamtse.io.encoding import encoder

        label = LABEL.format(FORMAT_VERSION, len(self.samples))
        with encoder(Path(path), SAMPLE_RATE, "WAV", "FLOAT", label) as write:
            write(self.samples)

    @classmethod
    def load(
        cls, source: str | os.PathLike[str] | bytes | IO[bytes], max_seconds: float = MAX_SECONDS
    ) -> Self:
        """Read a saved voice, or make one from any audio file. `source` may be its bytes."""
        if isinstance(source, bytes | bytearray | memoryview):
            source = io.BytesIO(source)
        origin = Path(source) if isinstance(source, str | os.PathLike) else source

        def read_again() -> Iterator[Samples]:
            with AudioFile(origin) as file:
                yield from file.pieces()

        voice = cls.__new__(cls)
        with AudioFile(origin) as file:
            try:
                if label := re.fullmatch(LABEL.format(r"(\d+)", r"(\d+)"), file.comment):
                    voice._hold(_read_saved(file, int(label[1]), int(label[2])))
                else:
                    _check_length(max(file.seconds or 0, MIN_SECONDS), max_seconds)
                    voice._hold(_enrol(file.pieces(), read_again, file.samplerate, max_seconds))
            except VoiceError as error:
                raise VoiceError(f"{file.label}: {error}") from error
        return voice


def check_voice(voice: Voice) -> Voice:
    """Return a voice, and refuse anything else, such as its audio."""
    if not isinstance(voice, Voice):
        raise VoiceError(
            f"Expected a Voice, but got {type(voice).__name__}. Make one from a file with "
            "`Voice.load`, or from samples with `Extractor.enroll`."
        )
    return voice


def _check_length(seconds: float, most: float) -> None:
    if not MIN_SECONDS <= seconds <= most:
        raise VoiceError(
            f"The reference is {seconds:.2f} s long, but must be {MIN_SECONDS} to {most} s. {CURE}"
        )


def _read_saved(file: AudioFile, version: int, count: int) -> Samples:
    """Return the samples of a saved voice as they are, if they match its label."""
    if version > FORMAT_VERSION:
        raise VoiceError(f"This voice has format {version}, which needs a later streamtse.")
    plausible = MIN_SOUND_SECONDS * SAMPLE_RATE <= count <= KEPT_SECONDS * SAMPLE_RATE
    changed = VoiceError(
        "This saved voice has been cut or converted. Copy it again, or enrol anew."
    )

    def check(seconds: float) -> None:
        if seconds > KEPT_SECONDS:
            raise changed

    if not plausible or (file.frames, file.samplerate) != (count, SAMPLE_RATE):
        raise changed
    try:
        samples = file.whole(check)
    except AudioError as error:
        raise changed from error
    if len(samples) != count:
        raise changed
    return samples


def _enrol(
    pieces: Iterable[Samples],
    read_again: Callable[[], Iterable[Samples]],
    sample_rate: int,
    max_seconds: float,
) -> Samples:
    """Return the best speech in a reference, centred and at a standard level.

    Only the level of each hop is kept for the whole reference, which is 1 MB for an hour.
    """
    levels, held, count = [], [], 0
    for hops in _hops(pieces, sample_rate, max_seconds):
        levels.append(hops.std(1))
        if (count := count + len(hops)) <= HELD_HOPS:
            held.append(hops)
    chosen = _best_speech(np.concatenate(levels))
    is_held = chosen[-1] < sum(map(len, held))
    kept, start = [], 0
    for hops in held if is_held else _hops(read_again(), sample_rate, max_seconds):
        kept.append(hops[chosen[(start <= chosen) & (chosen < start + len(hops))] - start])
        if (start := start + len(hops)) > chosen[-1]:
            break
    samples = OffsetRemover()(np.concatenate(kept).ravel())
    return samples * np.float32(0.5 / np.abs(samples).max())


def _hops(pieces: Iterable[Samples], sample_rate: int, max_seconds: float) -> Iterator[Samples]:
    """Yield the audio at the model's rate as [hops, MEL_HOP], and check its length."""
    resample, rest, frames = Resampler(sample_rate, SAMPLE_RATE), NOTHING, 0
    for piece in itertools.chain(pieces, [None]):
        if piece is None:
            _check_length(frames / sample_rate, max_seconds)
        elif (frames := frames + len(piece)) > max_seconds * sample_rate:
            raise VoiceError(
                f"The reference is too long: it must be {MIN_SECONDS} to {max_seconds} s. {CURE}"
            )
        fresh = resample(NOTHING, True) if piece is None else resample(piece)
        samples = np.concatenate([rest, fresh])
        whole, rest = np.split(samples, [len(samples) // MEL_HOP * MEL_HOP])
        yield whole.reshape(-1, MEL_HOP)


def speech_hops(rms: Samples) -> NDArray[np.bool_]:
    """Mark the hops that have sound, given each one's RMS. Raise if they cannot be speech."""
    needed = round(MIN_SOUND_SECONDS * SAMPLE_RATE / MEL_HOP)
    # Not the very loudest hop, which may be a click.
    level = np.sort(rms)[-needed:].min(initial=np.inf)
    sound = rms > np.maximum(SILENT_RMS, SOUND_RATIO * level)
    if sound.sum() < needed:
        raise VoiceError(
            f"The reference is silent, or has under {MIN_SOUND_SECONDS} s of sound. {CURE}"
        )
    quiet, loud = np.percentile(rms[sound], [10, 90])
    if loud < STEADY_RATIO * quiet:
        raise VoiceError(
            f"The reference is a steady sound, such as hiss or hum, not speech. {CURE}"
        )
    return sound


def near_sound(sound: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Widen the marked hops by a margin, so that words keep their edges and short pauses."""
    return np.convolve(sound, np.ones(2 * MARGIN_HOPS + 1), "same") > 0


def _best_speech(rms: Samples) -> NDArray[np.intp]:
    """Choose hops by level: without silence, the first KEPT_SECONDS that have the most sound."""
    sound = speech_hops(rms)
    near = near_sound(sound)
    hops, sound = np.flatnonzero(near), sound[near]
    kept = min(KEPT_SECONDS * SAMPLE_RATE // MEL_HOP, len(hops))
    return hops[np.convolve(sound, np.ones(kept), "valid").argmax() :][:kept]
