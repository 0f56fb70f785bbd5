"""The demo: it mixes two public-domain synthetic voices, and extracts each from the mixture."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from streamtse.audio import audio_writer, read_model_rate
from streamtse.chunking import SAMPLE_RATE
from streamtse.evaluation.cases import mix
from streamtse.evaluation.signal_measures import si_sdr
from streamtse.plots import saved_figure
from streamtse.runtime.audio.samples import Samples
from streamtse.runtime.extractor import Extractor
from streamtse.starter import DEMO_RECORDINGS

SPEAKERS = ("woman", "man")


def run_demo(extractor: Extractor, folder: Path) -> dict[str, float]:
    """Write the demo's audio and spectrograms. Return each output's SI-SDR gain, by file name."""
    woman, man = (read_model_rate(DEMO_RECORDINGS / f"{speaker}.ogg") for speaker in SPEAKERS)
    voices = mix(woman, man, snr_db=0)
    mixture = voices[0] + voices[1]
    audio, pictures, gains = {"mixture.wav": mixture}, {"Mixture": mixture}, {}
    for speaker, clean in zip(SPEAKERS, voices, strict=True):
        reference = read_model_rate(DEMO_RECORDINGS / f"{speaker}-reference.ogg")
        result = extractor.extract(mixture, extractor.enroll(reference))
        audio |= {f"{speaker}-reference.wav": reference, f"{speaker}-extracted.wav": result}
        pictures |= {f"The {speaker}, extracted": result, f"The {speaker}, original": clean}
        gains[f"{speaker}-extracted.wav"] = si_sdr(result, clean) - si_sdr(mixture, clean)
    for name, samples in audio.items():
        with audio_writer(folder / name, SAMPLE_RATE) as write:
            write(samples)
    with saved_figure(folder / "spectrograms.png", 9, 1.8 * len(pictures)) as figure:
        _draw_spectrograms(figure, pictures)
    return gains


def _draw_spectrograms(figure: Figure, signals: dict[str, Samples]) -> None:
    rows = figure.subplots(len(signals), sharex=True)
    for axes, (title, samples) in zip(rows, signals.items(), strict=True):
        with np.errstate(divide="ignore"):  # digital silence is minus infinity in decibels
            axes.specgram(samples, NFFT=512, Fs=SAMPLE_RATE, noverlap=384, vmin=-100, vmax=-40)
        axes.set(title=title, ylabel="Hz", ylim=(0, 4000), facecolor="#440154")
    rows[-1].set_xlabel("Seconds")
