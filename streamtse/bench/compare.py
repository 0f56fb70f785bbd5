"""Compares saved benchmark results with those in StarTSE's paper."""

import json
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from streamtse.errors import SettingError
from streamtse.plots import saved_figure


class Result(NamedTuple):
    """One row of the comparison: a model's real-time factor (RTF) on some hardware."""

    source: str
    hardware: str
    model: str
    chunk: str
    rtf: float
    times_eager: float | None = None
    roofline_rtf: float | None = None


PAPER = [
    Result("StarTSE paper, Table IV", card, "StarTSE", "560 ms", rtf)
    for card, rtf in (("NVIDIA V100", 0.433), ("NVIDIA RTX 4090", 0.248), ("NVIDIA L40S", 0.182))
]


def read_results(path: Path) -> list[Result]:
    """Read the run, or the sweep of runs, in a file from `bench-rtf --json`."""
    try:
        saved = json.loads(path.read_bytes())
        return [
            Result(
                path.name,
                str(run["hardware"]),
                f"{run['model']}, {run['precision']}",
                f"{int(run['chunk_ms'])} ms" if run["chunk_ms"] else "offline",
                float(run["runtime"]["rtf"]),
                run["speedups"].get("PyTorch eager"),
                (run.get("floors") or {}).get("rtf"),
            )
            for run in (saved if isinstance(saved, list) else [saved])
        ]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SettingError(
            f"{path} holds no results. Give files from `bench-rtf --json`."
        ) from error


def table(results: list[Result]) -> str:
    """Format the results as a text table."""
    headers = ["Source", "Hardware", "Model", "Chunk", "RTF", "Times eager", "Roofline"]
    return tabulate(
        results, headers, floatfmt=["", "", "", "", ".4f", ".1f", ".4f"], missingval="-"
    )


def plot(results: list[Result], path: Path) -> None:
    """Save a bar chart of each result's RTF, with its roofline where that is known."""
    with saved_figure(path, 9, 1.2 + 0.5 * len(results)) as figure:
        axes, rows = figure.subplots(), range(len(results))
        colours = ["0.7" if result in PAPER else "C0" for result in results]
        bars = axes.barh(rows, [result.rtf for result in results], color=colours)
        axes.bar_label(bars, fmt="%.3g", padding=3)
        rooflines = [result.roofline_rtf or 0 for result in results]
        roofline_bars = axes.barh(rows, rooflines, 0.3, color="navy")
        if any(result.roofline_rtf for result in results):
            axes.legend([roofline_bars], ["Roofline"])
        labels = [f"{r.hardware}\n{r.model}, {r.chunk}" for r in results]
        axes.set_yticks(rows, labels, parse_math=False)
        axes.set_xlabel("Real-time factor; lower is faster. Grey is the paper's Table IV.")
        axes.margins(x=0.1)
        axes.invert_yaxis()
