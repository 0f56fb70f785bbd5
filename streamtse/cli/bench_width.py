"""The `streamtse bench-width` command, which times every interface."""

import tempfile
from pathlib import Path

import click

from streamtse.cli.command import Command, device_option, json_option, threads_option
from streamtse.io.files import check_outputs, save_json

LIVE, OFFLINE = ("starter", "paper-random", "lauratse-random"), ("lauratse-random", "gentse-random")


@click.command(cls=Command)
@click.option(
    "--model", "live", multiple=True, help="A model to stream; repeat for more.  [default: all]"
)
@click.option(
    "--offline", multiple=True, metavar="MODEL", help="A model to run offline; repeat for more."
)
@click.option(
    "--count", type=click.IntRange(1, 100_000), default=100, help="Chunks to time in each case."
)
@click.option(
    "--minutes",
    type=click.FloatRange(0, 600),
    default=60,
    show_default=True,
    help="The length of the long stream. The long file is twice as long.",
)
@json_option
@device_option
@threads_option
def bench_width(
    live: tuple[str, ...],
    offline: tuple[str, ...],
    count: int,
    minutes: float,
    json_file: Path | None,
    device: str,
    threads: int | None,
) -> None:
    """Time each model through the Python API, the command line and the server."""
    from tabulate import tabulate

    from streamtse.bench.width import Width, start_up
    from streamtse.runtime.backends.registry import check_device, thread_count

    check_device(device)
    check_outputs([json_file], [*live, *offline])
    settings = device, thread_count(threads), count, minutes
    live, offline = (live, offline) if live or offline else (LIVE, OFFLINE)
    results: dict[str, dict[str, float]] = {}

    def report(name: str, figures: dict[str, float]) -> None:
        click.echo(tabulate(figures.items(), [name, ""], floatfmt=".3g") + "\n")
        results[name] = figures

    report("Start-up", dict(start_up()))
    for model, is_offline in [*((x, False) for x in live), *((x, True) for x in offline)]:
        with tempfile.TemporaryDirectory() as folder:
            figures = Width(model, is_offline, Path(folder), *settings).figures()
            report(f"{model}, offline" if is_offline else model, dict(figures))
    save_json(results, json_file)
