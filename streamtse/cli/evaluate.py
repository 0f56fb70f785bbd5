"""The `streamtse evaluate` command, which scores extraction quality."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamtse.cli.command import (
    Command,
    check_chunk_or_offline,
    default_model,
    device_option,
    json_option,
    threads_option,
)
from streamtse.errors import AudioError, SettingError
from streamtse.io.files import check_outputs, save_json
from streamtse.plots import check_picture

if TYPE_CHECKING:
    from streamtse.evaluation.metrics import Metric, Models

DEFAULT_METRICS = ("dnsmos", "wer", "similarity")
METRIC_CHOICES = click.Choice([*DEFAULT_METRICS, "nisqa", "speechbert", "none"], False)


@click.command(cls=Command)
@click.argument("mixtures", metavar="LIST", type=Path)
@click.option(
    "--bundle", "bundles", type=Path, multiple=True, help="A bundle to score; repeat to compare."
)
@click.option("--model", help="A model to export and score.  [default: starter, if no --bundle]")
@click.option(
    "--chunk",
    "sizes",
    type=int,
    multiple=True,
    help="Chunk length in ms for --model; repeat to sweep.",
)
@click.option("--offline", is_flag=True, help="Run --model on whole files, not in chunks.")
@click.option(
    "--measure",
    "metric_names",
    type=METRIC_CHOICES,
    multiple=True,
    help="A metric that needs a model; repeat for more.  "
    "[default: dnsmos, wer, similarity; wer with --conditions]",
)
@click.option("--whisper", help="The speech recogniser for wer.  [default: openai/whisper-base]")
@click.option("--language", help="The spoken language, for wer.  [default: en]")
@click.option(
    "--speaker-model", help="The model for similarity.  [default: microsoft/wavlm-base-plus-sv]"
)
@click.option("--speech-model", help="The model for speechbert.  [default: microsoft/wavlm-large]")
@click.option("--count", type=click.IntRange(1), help="Score only this many rows, from the top.")
@click.option(
    "--one-way",
    is_flag=True,
    help="Score each row only as listed, as the paper does, and not also reversed.",
)
@click.option("--conditions", is_flag=True, help="Score phone lines, rooms, noise and more.")
@click.option("--rooms", type=Path, help="For --conditions: a folder of impulse responses.")
@click.option("--noise", type=Path, help="For --conditions: a folder of noise and music.")
@click.option("--meetings", type=Path, help="For --conditions: a list of real recordings' turns.")
@json_option
@click.option("--plot", type=Path, help="Draw quality against chunk size and RTF here.")
@device_option
@threads_option
def evaluate(
    mixtures: Path,
    bundles: tuple[Path, ...],
    model: str | None,
    sizes: tuple[int, ...],
    offline: bool,
    metric_names: tuple[str, ...],
    count: int | None,
    one_way: bool,
    conditions: bool,
    rooms: Path | None,
    noise: Path | None,
    meetings: Path | None,
    json_file: Path | None,
    plot: Path | None,
    device: str,
    threads: int | None,
    **models: str | None,
) -> None:
    """Score bundles, and compare them with the unprocessed mixture.

    LIST is a CSV of target, interferer, reference and snr_db, or Libri2Mix's metadata.
    """
    from streamtse.acoustics import read_noises, read_rooms
    from streamtse.cli.default_bundle import bundle_or_default
    from streamtse.evaluation.cases import read_cases
    from streamtse.evaluation.condition_scores import ConditionScores
    from streamtse.evaluation.conditions import conditions as every_condition
    from streamtse.evaluation.meetings import Meetings
    from streamtse.evaluation.metrics import Models
    from streamtse.evaluation.report import Report
    from streamtse.evaluation.scoring import System, score
    from streamtse.runtime.extractor import Extractor

    check_chunk_or_offline(offline, bool(sizes))
    if (rooms or noise or meetings) and not conditions:
        raise SettingError("--rooms, --noise and --meetings are for --conditions. Add it.")
    if plot and conditions:
        raise SettingError("--conditions gives only a table. Leave out --plot.")
    if plot:
        check_picture(plot)
    rows = [cases[:1] if one_way else cases for cases in read_cases(mixtures)[:count]]
    turns = Meetings(meetings) if meetings else None
    listed = [x for cases in rows for case in cases for x in case if isinstance(x, Path)]
    for path in (listed := listed + (turns.files if turns else [])):
        if not path.is_file():
            raise AudioError(f"There is no file {path}. Paths count from the list's folder.")
    check_outputs([json_file, plot], [mixtures, meetings, rooms, noise, model, *bundles, *listed])
    measured_rooms = read_rooms(rooms, held_out=True) if rooms else []
    noises = read_noises(noise, held_out=True) if noise else []
    systems = [System.unprocessed()]
    systems += [System.of(Extractor(path, device, threads), str(path)) for path in bundles]
    defaults: list[int | None] = []
    if offline:
        defaults = [None]
    elif model or not bundles:
        defaults = [560]
    model = model or default_model(offline)
    for chunk_ms in sizes or defaults:
        backend = bundle_or_default(None, model, device, threads, chunk_ms)
        name = f"{Path(model).stem}, {f'{chunk_ms} ms' if chunk_ms else 'offline'}"
        systems.append(System.of(Extractor.from_backend(backend), name))
    for system in systems[1:]:
        click.echo("{}: {model}, {precision}; {backend}".format(system.name, **system.facts))
    chosen = Models(device=device, **{key: name for key, name in models.items() if name})
    metrics, left_out = _metrics(metric_names, ("wer",) if conditions else DEFAULT_METRICS, chosen)
    report: Report | ConditionScores
    if conditions:
        report = ConditionScores(systems)
        report.score_rows(rows, every_condition(measured_rooms, noises), metrics)
        if turns:
            report.score_meetings(turns)
    else:
        score(systems, rows, metrics)
        report = Report(systems)
    click.echo("\n".join(["", report.text(), *(f"Not measured. {x}" for x in left_out.values())]))
    save_json(report.as_json() | {"models": vars(chosen), "not_measured": left_out}, json_file)
    if plot and isinstance(report, Report):
        report.plot(plot)


def _metrics(
    metric_names: tuple[str, ...], defaults: tuple[str, ...], models: "Models"
) -> tuple[list["Metric"], dict[str, str]]:
    """Load the metrics, and return them with the reason for each one that was left out.

    A default metric that cannot load is left out. One that the user asked for raises an error.
    """
    from streamtse.evaluation.metrics import load_metric

    metrics, left_out = [], {}
    for name in dict.fromkeys(x for x in metric_names or defaults if x != "none"):
        try:
            metrics.append(load_metric(name, models))
        except SettingError as error:
            if metric_names or models.differs_for(name):
                raise
            left_out[name] = str(error)
    return metrics, left_out
