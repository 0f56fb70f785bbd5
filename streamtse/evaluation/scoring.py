"""Runs each system on each case, and summarises the scores with confidence intervals."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import scipy.stats
from tqdm import tqdm

from streamtse.chunking import SAMPLE_RATE
from streamtse.errors import NotFiniteError
from streamtse.evaluation.cases import Case
from streamtse.evaluation.metrics import Metric, Scores
from streamtse.evaluation.signal_measures import gain_db, si_sdr, succeeded
from streamtse.runtime.audio.samples import Samples
from streamtse.runtime.extractor import Extractor
from streamtse.runtime.voice import Voice

IMPROVEMENT, RTF = "SI-SDR improvement, dB", "RTF"
MIXTURE, BOTH = "mixture", "both"
RESAMPLES = 2_000


class Estimate(NamedTuple):
    """A metric's value, with its 95% bootstrap confidence interval."""

    value: float
    low: float
    high: float


@dataclass
class System:
    """Something to be scored, such as a bundle, with its description and its scores so far."""

    name: str
    extract: Callable[[Samples, Voice], Samples]
    facts: dict[str, Any] = field(default_factory=dict)
    scores: dict[str, list[Scores]] = field(default_factory=lambda: defaultdict(list))  # by side

    @classmethod
    def of(cls, extractor: Extractor, name: str) -> "System":
        """Wrap an extractor, and describe it from its manifest."""
        manifest = extractor.backend.manifest
        keys = ("model", "precision", "chunk_ms", "context_seconds")
        facts = {key: getattr(manifest, key) for key in keys}
        return cls(name, extractor.extract, facts | {"backend": extractor.backend.description})

    @classmethod
    def unprocessed(cls) -> "System":
        """Return the baseline that passes the mixture through unchanged."""
        return cls(MIXTURE, lambda mixture, _: mixture)

    def run(self, mixture: Samples, voice: Voice, failed: Samples | None = None) -> Samples:
        """Extract the voice. If the output is not finite, return `failed`, or else silence.

        Callers choose `failed` so that a failure never improves a score.
        """
        try:
            return self.extract(mixture, voice)
        except NotFiniteError:
            return np.zeros_like(mixture) if failed is None else failed

    def summary(self) -> dict[str, dict[str, Estimate]]:
        """Estimate each metric for each side, and for both sides together.

        A row's two sides are not independent, so the bootstrap resamples them as a pair.
        """
        groups = {side: [rows] for side, rows in self.scores.items()}
        if len(groups) > 1:
            groups[BOTH] = list(self.scores.values())
        return {
            side: {
                name: _estimate(np.sum([[row[name] for row in rows] for rows in group], 0))
                for name in group[0][0]
            }
            for side, group in groups.items()
        }


def _estimate(ratios: np.ndarray) -> Estimate:
    def ratio(numerators: np.ndarray, denominators: np.ndarray, axis: int = -1) -> Any:
        return numerators.sum(axis) / np.maximum(denominators.sum(axis), 1e-9)

    value = float(ratio(*ratios.T))
    if (ratios == ratios[0]).all():
        return Estimate(value, value, value)
    low, high = scipy.stats.bootstrap(
        ratios.T, ratio, paired=True, method="percentile", n_resamples=RESAMPLES, batch=100, rng=0
    ).confidence_interval
    return Estimate(value, float(low), float(high))


def score(systems: list[System], rows: Sequence[Sequence[Case]], metrics: list[Metric]) -> None:
    """Run every system on every case, and append the results to each system's `scores`."""
    for cases in tqdm(rows, "Scoring", unit="mixture", disable=None, leave=False):
        voices = {path: Voice.load(path) for path in {case.reference for case in cases}}
        targets: dict[bytes, list[Any]] = {}
        for case in cases:
            target, other, mixture = case.audio()
            if target.tobytes() not in targets:
                targets[target.tobytes()] = [metric.target(target) for metric in metrics]
            for system in systems:
                output, scores = _separate(system, voices[case.reference], target, other, mixture)
                for metric, wanted in zip(metrics, targets[target.tobytes()], strict=True):
                    scores |= metric.score(output, wanted)
                system.scores[case.side].append(scores)


def _separate(
    system: System, voice: Voice, target: Samples, other: Samples, mixture: Samples
) -> tuple[Samples, Scores]:
    alone, absent = system.run(target, voice), system.run(other, voice, other)
    began = time.perf_counter()  # The runs above enrolled the voice, so that is not timed.
    output = system.run(mixture, voice)
    seconds, found = time.perf_counter() - began, si_sdr(output, target)
    values = {
        IMPROVEMENT: found - si_sdr(mixture, target),
        "Wrong speaker, %": 100 * (found < si_sdr(output, other)),
        "Target alone: SI-SDR, dB": si_sdr(alone, target),
        "Target absent: leakage, dB": gain_db(absent, other),
        "Inference success, %": 100 * succeeded(output, mixture),
    }
    scores: Scores = {name: (x, 1) for name, x in values.items()}
    return output, scores | ({RTF: (seconds, len(mixture) / SAMPLE_RATE)} if system.facts else {})
