"""A target speaker, as a few seconds of their speech."""

import os
import re
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import soxr

from streamtse.chunking import MEL_HOP, SAMPLE_RATE
from streamtse.errors import VoiceError
from streamtse.files import staged
from streamtse.runtime.packets import Audio, Packets
from streamtse.runtime.samples import Samples, as_samples, check_rate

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
CURE = f"Give about {KEPT_SECONDS} s of the person speaking alone."


class Voice:
    """Holds audio, not a model's caches, so one voice works with every bundle."""

    def __init__(self, reference: Audio, sample_rate: int = SAMPLE_RATE, **form: Any) -> None:
        check_rate(sample_rate)
        samples = Packets(**form).read(reference)
        _check_length(len(samples) / sample_rate, MAX_SECONDS)
        samples = _best_speech(soxr.resample(samples, sample_rate, SAMPLE_RATE))
        self._hold(samples * np.float32(0.5 / np.abs(samples).max()))

    def _hold(self, samples: Samples) -> None:
        self.samples = samples
        self.samples.flags.writeable = False

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a float WAV file with a label, under any name."""
        import soundfile

        form = {"samplerate": SAMPLE_RATE, "channels": 1, "subtype": "FLOAT", "format": "WAV"}
        with (
            staged(Path(path)) as draft,
            soundfile.SoundFile(os.fsencode(draft), "w", **form) as file,
        ):
            file.comment = LABEL.format(FORMAT_VERSION, len(self.samples))
            file.write(self.samples)

    @classmethod
    def load(
        cls, source: str | os.PathLike[str] | IO[bytes], max_seconds: float = MAX_SECONDS
    ) -> Self:
        """Read a saved voice, or make one from any audio file."""
        from streamtse.audio import AudioFile

        with AudioFile(Path(source) if isinstance(source, str | os.PathLike) else source) as file:
            try:
                if label := re.fullmatch(LABEL.format(r"(\d+)", r"(\d+)"), file.comment):
                    _check_label(int(label[1]), int(label[2]), file.frames, file.samplerate)
                    (voice := cls.__new__(cls))._hold(as_samples(file.whole()))
                    return voice
                return cls(
                    file.whole(lambda x: _check_length(max(x, MIN_SECONDS), max_seconds)),
                    file.samplerate,
                )
            except VoiceError as error:
                raise VoiceError(f"{file.label}: {error}") from error


def _check_length(seconds: float, most: float) -> None:
    if not MIN_SECONDS <= seconds <= most:
        raise VoiceError(
            f"The reference is {seconds:.2f} s long, but must be {MIN_SECONDS} to {most} s. {CURE}"
        )


def _check_label(version: int, count: int, frames: int, sample_rate: int) -> None:
    if version > FORMAT_VERSION:
        raise VoiceError(f"This voice has format {version}, which needs a later streamtse.")
    plausible = MIN_SOUND_SECONDS * SAMPLE_RATE <= count <= KEPT_SECONDS * SAMPLE_RATE
    if not plausible or (frames, sample_rate) != (count, SAMPLE_RATE):
        raise VoiceError(
            "This saved voice has been cut or converted. Copy it again, or enrol anew."
        )


def _best_speech(samples: Samples) -> Samples:
    """With silence trimmed, the first stretch of up to KEPT_SECONDS that has the most sound."""
    hops = samples[: len(samples) // MEL_HOP * MEL_HOP].reshape(-1, MEL_HOP)
    rms = hops.std(1)
    needed = round(MIN_SOUND_SECONDS * SAMPLE_RATE / MEL_HOP)
    # Not the very loudest hop, which may be a click.
    sound = rms > max(SILENT_RMS, SOUND_RATIO * np.sort(rms)[-needed])
    if sound.sum() < needed:
        raise VoiceError(
            f"The reference is silent, or has under {MIN_SOUND_SECONDS} s of sound. {CURE}"
        )
    quiet, loud = np.percentile(rms[sound], [10, 90])
    if loud < STEADY_RATIO * quiet:
        raise VoiceError(
            f"The reference is a steady sound, such as hiss or hum, not speech. {CURE}"
        )
    near = np.convolve(sound, np.ones(2 * MARGIN_HOPS + 1), "same") > 0
    hops, sound = hops[near], sound[near]
    kept = min(KEPT_SECONDS * SAMPLE_RATE // MEL_HOP, len(hops))
    return hops[np.convolve(sound, np.ones(kept), "valid").argmax() :][:kept].ravel()
