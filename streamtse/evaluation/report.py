"""Presents scores as tables, JSON and a plot."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from tabulate import tabulate

from streamtse.evaluation.scoring import IMPROVEMENT, MIXTURE, RTF, Estimate, System
from streamtse.plots import saved_figure

PLOTTED = (IMPROVEMENT, "WER, %", "DNSMOS OVL")


class Report:
    """Summarises systems that have been scored. The first must be the unprocessed mixture."""

    def __init__(self, systems: list[System]) -> None:
        self._systems, self._summaries = systems, [system.summary() for system in systems]
        self._count = len(next(iter(systems[0].scores.values())))

    def text(self) -> str:
        """Format one table for each side (direction) of the list, with a column for each system."""
        tables = []
        for side, metrics in self._summaries[-1].items():
            rows = [[x, *(_cell(x, own[side].get(x)) for own in self._summaries)] for x in metrics]
            headers = [f"{self._count} mixtures, {side}", *(x.name for x in self._systems)]
            tables.append(tabulate(rows, headers, disable_numparse=True))
        return "\n\n".join([*tables, "In brackets are 95% bootstrap intervals."])

    def as_json(self) -> dict[str, Any]:
        """Return each system's description and scores, as `evaluate --json` saves them."""
        systems = [
            {"name": system.name, **system.facts, "scores": _plain(summary)}
            for system, summary in zip(self._systems, self._summaries, strict=True)
        ]
        return {"mixtures": self._count, "systems": systems}

    def plot(self, path: Path) -> None:
        """Plot the last table's quality metrics against chunk size and against RTF."""
        side, metrics = [*self._summaries[-1].items()][-1]
        names, series = [name for name in PLOTTED if name in metrics], defaultdict(list)
        for system, summary in zip(self._systems[1:], self._summaries[1:], strict=True):
            facts = system.facts
            label = f"{Path(facts['model']).name}, {facts['precision']}"
            series[label].append((facts["chunk_ms"], summary[side]))
        with saved_figure(path, 9, 0.6 + 2.4 * len(names)) as figure:
            grid = figure.subplots(len(names), 2, sharex="col", sharey="row", squeeze=False)
            for name, (by_chunk, by_rtf) in zip(names, grid, strict=True):
                for index, (label, runs) in enumerate(series.items()):
                    style = {"color": f"C{index}", "label": label.replace("$", r"\$")}
                    _points(by_chunk, [(ms, x[name]) for ms, x in runs if ms], style)
                    _points(by_rtf, [(x[RTF].value, x[name]) for _, x in runs], style)
                for axes in (by_chunk, by_rtf):
                    axes.axhline(
                        self._summaries[0][side][name].value, c="0.6", ls=":", label=MIXTURE
                    )
                by_chunk.set_ylabel(name)
            grid[-1, 0].set_xlabel("Chunk, ms")
            grid[-1, 1].set_xlabel("Real-time factor")
            grid[0, 1].legend()


def _points(axes: Any, points: list[tuple[float, Estimate]], style: dict[str, str]) -> None:
    for index, (x, y) in enumerate(points):
        spread = [[max(y.value - y.low, 0)], [max(y.high - y.value, 0)]]
        axes.errorbar(
            x, y.value, spread, fmt="o", capsize=3, **style | ({"label": ""} if index else {})
        )


def _plain(summary: dict[str, dict[str, Estimate]]) -> dict[str, Any]:
    return {side: {k: x._asdict() for k, x in found.items()} for side, found in summary.items()}


def _cell(metric: str, estimate: Estimate | None) -> str:
    if estimate is None:
        return "-"
    digits = 1 if "%" in metric else 2 if "dB" in metric else 4 if metric == RTF else 3
    value, low, high = (f"{x:.{digits}f}" for x in estimate)
    return value if low == high else f"{value} [{low}, {high}]"
