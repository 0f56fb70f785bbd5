"""The model card's figures that `streamtse evaluate` does not give.

python tools/probe_starter.py LIST [BUNDLE]

Targets must be named as LibriSpeech names them, starting with the speaker.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soxr
from tabulate import tabulate

from streamtse import Extractor, Voice
from streamtse.chunking import SAMPLE_RATE
from streamtse.cli.default_bundle import starter_or
from streamtse.evaluation.cases import Case, read_cases
from streamtse.evaluation.signal_measures import si_sdr
from streamtse.runtime.backends.base import Workspace
from streamtse.runtime.backends.observed import ObservedBackend
from streamtse.runtime.samples import Samples

MINUTE, LONG_STREAMS, ACTIVE = 60 * SAMPLE_RATE, 8, 0.25
random = np.random.default_rng(0)


def improvement(output: Samples, mixture: Samples, target: Samples) -> float:
    return si_sdr(output, target) - si_sdr(mixture, target)


def with_scrambled_tokens(extractor: Extractor) -> Extractor:
    def scramble(graph: str, workspace: Workspace, run: Callable[[], None]) -> None:
        if graph == "arlm":
            size = extractor.backend.manifest.config["codebook_size"]
            workspace.write("tokens", random.integers(size, size=workspace.read("tokens").shape))
        run()

    return Extractor.from_backend(ObservedBackend(extractor.backend, scramble))


def conditions(extractor: Extractor, cases: list[Case]) -> dict[str, float]:
    scrambled, found = with_scrambled_tokens(extractor), defaultdict(list)
    for case in cases:
        (target, other, mixture), voice = case.audio(), Voice.load(case.reference)
        noise = random.normal(0, mixture.std() / 10, len(mixture)).astype(np.float32)
        narrow = [soxr.resample(x, SAMPLE_RATE, 8_000) for x in (mixture, target)]
        quiet = mixture * (10 ** (-45 / 20) / np.abs(mixture).max())
        for name, system, rate, heard, wanted in (
            ("As it is", extractor, SAMPLE_RATE, mixture, target),
            ("SELM's tokens scrambled", scrambled, SAMPLE_RATE, mixture, target),
            ("Peaking at -45 dBFS", extractor, SAMPLE_RATE, quiet, target),
            ("White noise 20 dB down", extractor, SAMPLE_RATE, mixture + noise, target),
            ("At 8 kHz", extractor, 8_000, narrow[0], narrow[1]),
        ):
            output = system.extract(heard, voice, rate)
            found[f"{name}, dB"].append(improvement(output, heard, wanted))
        for name, heard in (("mixture", mixture), ("target", target), ("other voice", other)):
            with extractor.open(voice) as stream:
                stream.push(heard)
                found[f"Active chunks: {name}, %"] += [
                    100 * (x > ACTIVE) for x in stream.activities
                ]
    return {name: float(np.mean(values)) for name, values in found.items()}


def long_streams(extractor: Extractor, cases: list[Case]) -> dict[str, float]:
    """A minute of one speaker's mixtures, ten times over, each at another phase of the chunks."""
    by_speaker, ends = defaultdict(list), []
    for case in cases:
        by_speaker[case.target.name.partition("-")[0]].append(case)
    for own in list(by_speaker.values())[:LONG_STREAMS]:
        target, _, mixture = (
            np.resize(np.concatenate(x), MINUTE) for x in zip(*map(Case.audio, own), strict=True)
        )
        laps = extractor.extract(np.tile(mixture, 10), Voice.load(own[0].reference)).reshape(10, -1)
        ends.append([improvement(lap, mixture, target) for lap in laps[[0, -1]]])
    return dict(zip(("Minute one, dB", "Minute ten, dB"), np.mean(ends, 0), strict=True))


def main() -> None:
    cases = [case for both in read_cases(Path(sys.argv[1])) for case in both]
    extractor = starter_or(Path(sys.argv[2]) if sys.argv[2:] else None, "cpu", 1)
    figures = conditions(extractor, cases) | long_streams(extractor, cases)
    print(tabulate(figures.items(), floatfmt=".2f"))


if __name__ == "__main__":
    main()
