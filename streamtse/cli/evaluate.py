"""`streamtse evaluate`"""

from pathlib import Path

import click

from streamtse.cli.command import Command, bundle_option, device_option, threads_option


@click.command(cls=Command)
@click.argument("mixtures", metavar="LIST", type=Path)
@bundle_option
@device_option
@threads_option
def evaluate(mixtures: Path, bundle: Path | None, device: str, threads: int | None) -> None:
    """Score SI-SDR improvement on LIST, a CSV of target, interferer, reference and snr_db."""
    from streamtse.bench.quality import read_cases, score_table
    from streamtse.cli.default_bundle import starter_or

    cases = read_cases(mixtures)
    extractor = starter_or(bundle, device, threads)
    manifest = extractor.backend.manifest
    click.echo(f"{manifest.model}, {manifest.precision}, {manifest.cut}")
    click.echo(score_table(extractor, cases))
