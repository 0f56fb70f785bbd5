"""Scores systems under each condition, with the worst tenth beside each typical value."""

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
# Each person may have a microphone of their own. A phone line hides much of that clue.
MEETING_CHANNELS = {
    "Real meetings, enrolled from the meeting": lambda samples: samples,
    "The same meetings down a phone line": down_a_phone_line,
}


class Summary(NamedTuple):
    value: float
    worst_tenth: float  # the mean of the worst tenth of the trials, or of the worst one
    trials: int


class ConditionScores:
    """Each trial's scores, by condition, measure and system."""

    def __init__(self, systems: list[System]) -> None:
        self._systems = systems
        self._trials: dict[tuple[str, str], list[list[tuple[float, float]]]] = defaultdict(
            lambda: [[] for _ in systems]
        )

    def _add(self, condition: str, system: int, scores: Scores) -> None:
        for measure, share in scores.items():
            self._trials[condition, measure][system].append(share)

    def score_rows(
        self, rows: Sequence[Sequence[Case]], conditions: list[Condition], metrics: list[Metric]
    ) -> None:
        """Only conditions with two voices score a row both ways round."""
        for seed, cases in enumerate(tqdm(rows, "Scoring", unit="row", disable=None, leave=False)):
            scenes = [Scene(*case.audio()[:2], read_listed(case.reference)) for case in cases]
            truths = [[metric.target(scene.target) for metric in metrics] for scene in scenes]
            for condition in conditions:
                ways = len(scenes) if condition.kind == "two voices" else 1
                for clean, truth in zip(scenes[:ways], truths, strict=False):
                    asked = (
                        [] if condition.kind == "absent" else [*zip(metrics, truth, strict=True)]
                    )
                    quieter = clean.target.std() < clean.other.std()
                    self._score(condition, condition.scene(clean, seed), quieter, asked)

    def _score(
        self, condition: Condition, scene: Scene, quieter: bool, metrics: list[tuple[Metric, Any]]
    ) -> None:
        heard, voice = scene.heard, Voice(scene.reference)
        for index, system in enumerate(self._systems):
            output = system.run(heard, voice, heard if condition.kind == "absent" else None)
            values = _measures(condition.kind, output, heard, scene, quieter)
            self._add(condition.name, index, {name: (x, 1) for name, x in values.items()})
            for metric, truth in metrics:
                self._add(condition.name, index, metric.score(output, truth))

    def score_meetings(self, meetings: Meetings) -> None:
        """Others' turns count by recording. Own turns count by person, so the worst shows."""
        for name, channel in MEETING_CHANNELS.items():
            self._score_excerpts(name, list(meetings.excerpts(channel)))

    def _score_excerpts(self, condition: str, excerpts: list[Excerpt]) -> None:
        for index, system in enumerate(self._systems):
            own: dict[str, list[tuple[Samples, Samples]]] = defaultdict(list)
            for x in excerpts:
                output = system.run(x.heard, x.voice)
                if x.heard[x.others].any():
                    level = gain_db(output[x.others], x.heard[x.others])
                    self._add(condition, index, {OTHERS: (level, 1)})
                if x.heard[x.own].any():
                    own[x.speaker].append((output[x.own], x.heard[x.own]))
            for turns in own.values():
                level = gain_db(*map(np.concatenate, zip(*turns, strict=True)))
                self._add(condition, index, {OWN: (level, 1)})

    def _summaries(self) -> dict[tuple[str, str], list[Summary]]:
        order = list(dict.fromkeys(condition for condition, _ in self._trials))
        keys = sorted(self._trials, key=lambda key: order.index(key[0]))
        return {key: [_summary(key[1], x) for x in self._trials[key]] for key in keys}

    def text(self) -> str:
        """One table, with a column for each system."""
        rows, last = [], None
        for (condition, measure), summaries in self._summaries().items():
            cells = (_cell(measure, x) for x in summaries)
            rows.append(["" if condition == last else condition, measure, *cells])
            last = condition
        headers = ["Condition", "Measure", *(system.name for system in self._systems)]
        table = tabulate(rows, headers, disable_numparse=True)
        return f"{table}\n\nIn brackets is the mean of the worst tenth of the trials."

    def as_json(self) -> dict[str, Any]:
        """Each system's facts, and its summaries by condition and measure."""
        systems = [{"name": x.name, **x.facts, "conditions": {}} for x in self._systems]
        for (condition, measure), summaries in self._summaries().items():
            for system, summary in zip(systems, summaries, strict=True):
                system["conditions"].setdefault(condition, {})[measure] = summary._asdict()
        return {"systems": systems}


def _measures(
    kind: str, output: Samples, heard: Samples, scene: Scene, quieter: bool
) -> dict[str, float]:
    if kind == "absent":
        return {LEVEL: gain_db(output, heard)}
    lost = {LOST: 100 * frames_lost(output, scene.target)}
    if kind == "alone":
        return lost
    found = si_sdr(output, scene.target)
    values = {IMPROVEMENT: found - si_sdr(heard, scene.target)} | lost
    if kind == "two voices" and quieter:
        values[WRONG] = 100 * (found < si_sdr(output, scene.other))
    return values


def _summary(measure: str, shares: list[tuple[float, float]]) -> Summary:
    parts, wholes = np.array(shares, float).T
    values = parts / np.maximum(wholes, 1)
    worst_first = np.argsort(-values if measure in LOWER_IS_BETTER else values)
    worst = worst_first[: math.ceil(len(values) / 10)]
    typical = np.median(values) if measure == LEVEL else parts.sum() / max(wholes.sum(), 1)
    worst_tenth = parts[worst].sum() / max(wholes[worst].sum(), 1)
    return Summary(float(typical), float(worst_tenth), len(values))


def _cell(measure: str, summary: Summary) -> str:
    digits = 1 if "%" in measure else 2
    # A trial has the wrong speaker or it has not, so its worst tenth says nothing more.
    worst = "" if measure == WRONG else f" [{summary.worst_tenth:.{digits}f}]"
    return f"{summary.value:.{digits}f}{worst}"
