"""`streamtse evaluate`"""

from pathlib import Path

import click

from streamtse.cli.command import Command, threads_option


@click.command(cls=Command)
@click.argument("mixtures", metavar="LIST", type=Path)
@click.option("--bundle", type=Path, help="From export-engines.  [default: the starter model]")
@threads_option
def evaluate(mixtures: Path, bundle: Path | None, threads: int | None) -> None:
    """Score SI-SDR improvement on LIST, a CSV of target, interferer, reference and snr_db."""
    from streamtse.bench.quality import read_cases, score_table
    from streamtse.cli.default_bundle import default_bundle
    from streamtse.runtime.extractor import Extractor

    cases = read_cases(mixtures)
    extractor = Extractor(bundle or default_bundle("starter"), threads=threads)
    manifest = extractor.backend.manifest
    click.echo(f"{manifest.model}, {manifest.precision}, {manifest.chunk_ms} ms chunks")
    click.echo(score_table(extractor, cases))
