"""Scores systems under each acoustic condition, reporting the typical and the worst trials."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate
from tqdm import tqdm

from streamtse.evaluation.cases import Case, read_listed
from streamtse.evaluation.conditions import Condition, Scene, down_a_phone_line
from streamtse.evaluation.meetings import Excerpt, Meetings
from streamtse.evaluation.metrics import Metric, Scores
from streamtse.evaluation.scoring import IMPROVEMENT, System
from streamtse.evaluation.signal_measures import frames_lost, gain_db, si_sdr
from streamtse.runtime.audio.samples import Samples
from streamtse.runtime.voice import Voice

LOST, WRONG, LEVEL = "Frames lost, %", "Wrong speaker when quieter, %", "Median level, dB"
OTHERS, OWN = "Others' turns, dB", "Each person's own turns, dB"
LOWER_IS_BETTER = (LOST, WRONG, LEVEL, OTHERS, "WER, %")
# A model could tell people apart by their microphones. A phone line hides most of that difference.
MEETING_CHANNELS = {
    "Real meetings, enrolled from the meeting": lambda samples: samples,
    "The same meetings down a phone line": down_a_phone_line,
}


class Summary(NamedTuple):
    """One metric's typical value over a condition's trials, and its value on the worst tenth."""

    value: float
    worst_tenth: float  # the mean of the worst tenth of the trials, or of the worst one
    trials: int


class ConditionScores:
    """Collects each trial's scores by condition, metric and system, and reports them."""

    def __init__(self, systems: list[System]) -> None:
        self._systems = systems
        self._trials: dict[tuple[str, str], list[list[tuple[float, float]]]] = defaultdict(
            lambda: [[] for _ in systems]
        )

    def _add(self, condition: str, system: int, scores: Scores) -> None:
        for metric_name, ratio in scores.items():
            self._trials[condition, metric_name][system].append(ratio)

    def score_rows(
        self, rows: Sequence[Sequence[Case]], conditions: list[Condition], metrics: list[Metric]
    ) -> None:
        """Score every row under every condition. Two-voice conditions also score it reversed."""
        for seed, cases in enumerate(tqdm(rows, "Scoring", unit="row", disable=None, leave=False)):
            scenes = [Scene(*case.audio()[:2], read_listed(case.reference)) for case in cases]
            targets = [[metric.target(scene.target) for metric in metrics] for scene in scenes]
            for condition in conditions:
                directions = len(scenes) if condition.kind == "two voices" else 1
                for clean, target in zip(scenes[:directions], targets, strict=False):
                    applicable = (
                        [] if condition.kind == "absent" else [*zip(metrics, target, strict=True)]
                    )
                    quieter = bool(clean.target.std() < clean.other.std())
                    self._score(condition, condition.scene(clean, seed), quieter, applicable)

    def _score(
        self, condition: Condition, scene: Scene, quieter: bool, metrics: list[tuple[Metric, Any]]
    ) -> None:
        mixture, voice = scene.mixture, Voice(scene.reference)
        for index, system in enumerate(self._systems):
            output = system.run(mixture, voice, mixture if condition.kind == "absent" else None)
            values = _signal_metrics(condition.kind, output, mixture, scene, quieter)
            self._add(condition.name, index, {name: (x, 1) for name, x in values.items()})
            for metric, target in metrics:
                self._add(condition.name, index, metric.score(output, target))

    def score_meetings(self, meetings: Meetings) -> None:
        """Measure how much each system turns down the target's turns and other people's.

        Other people's turns give one trial for each recording and target. The target's own turns
        give one trial for each person, so that a person who is always muted stands out.
        """
        for name, channel in MEETING_CHANNELS.items():
            self._score_excerpts(name, list(meetings.excerpts(channel)))

    def _score_excerpts(self, condition: str, excerpts: list[Excerpt]) -> None:
        for index, system in enumerate(self._systems):
            own: dict[str, list[tuple[Samples, Samples]]] = defaultdict(list)
            for x in excerpts:
                output = system.run(x.mixture, x.voice)
                if x.mixture[x.others].any():
                    level = gain_db(output[x.others], x.mixture[x.others])
                    self._add(condition, index, {OTHERS: (level, 1)})
                if x.mixture[x.own].any():
                    own[x.speaker].append((output[x.own], x.mixture[x.own]))
            for turns in own.values():
                level = gain_db(*map(np.concatenate, zip(*turns, strict=True)))
                self._add(condition, index, {OWN: (level, 1)})

    def _summaries(self) -> dict[tuple[str, str], list[Summary]]:
        order = list(dict.fromkeys(condition for condition, _ in self._trials))
        keys = sorted(self._trials, key=lambda key: order.index(key[0]))
        return {key: [_summary(key[1], x) for x in self._trials[key]] for key in keys}

    def text(self) -> str:
        """Format the scores as one table, with a column for each system."""
        rows, last = [], None
        for (condition, metric_name), summaries in self._summaries().items():
            cells = (_cell(metric_name, x) for x in summaries)
            rows.append(["" if condition == last else condition, metric_name, *cells])
            last = condition
        headers = ["Condition", "Measure", *(system.name for system in self._systems)]
        table = tabulate(rows, headers, disable_numparse=True)
        return f"{table}\n\nIn brackets is the mean of the worst tenth of the trials."

    def as_json(self) -> dict[str, Any]:
        """Return each system's description, and its summaries by condition and metric."""
        systems = [{"name": x.name, **x.facts, "conditions": {}} for x in self._systems]
        for (condition, metric_name), summaries in self._summaries().items():
            for system, summary in zip(systems, summaries, strict=True):
                system["conditions"].setdefault(condition, {})[metric_name] = summary._asdict()
        return {"systems": systems}


def _signal_metrics(
    kind: str, output: Samples, mixture: Samples, scene: Scene, quieter: bool
) -> dict[str, float]:
    if kind == "absent":
        return {LEVEL: gain_db(output, mixture)}
    lost = {LOST: 100 * frames_lost(output, scene.target)}
    if kind == "alone":
        return lost
    found = si_sdr(output, scene.target)
    values = {IMPROVEMENT: found - si_sdr(mixture, scene.target)} | lost
    if kind == "two voices" and quieter:
        values[WRONG] = 100 * (found < si_sdr(output, scene.other))
    return values


def _summary(metric_name: str, ratios: list[tuple[float, float]]) -> Summary:
    numerators, denominators = np.array(ratios, float).T
    values = numerators / np.maximum(denominators, 1)
    worst_first = np.argsort(-values if metric_name in LOWER_IS_BETTER else values)
    worst = worst_first[: math.ceil(len(values) / 10)]
    typical = (
        np.median(values) if metric_name == LEVEL else numerators.sum() / max(denominators.sum(), 1)
    )
    worst_tenth = numerators[worst].sum() / max(denominators[worst].sum(), 1)
    return Summary(float(typical), float(worst_tenth), len(values))


def _cell(metric_name: str, summary: Summary) -> str:
    digits = 1 if "%" in metric_name else 2
    # Each trial scores 0 or 100 for the wrong speaker, so its worst tenth adds no information.
    worst = "" if metric_name == WRONG else f" [{summary.worst_tenth:.{digits}f}]"
    return f"{summary.value:.{digits}f}{worst}"
