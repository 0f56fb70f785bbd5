"""`bench-rtf`"""

import json
from pathlib import Path

import click

from streamtse.cli.command import Command, source_model_option, threads_option


@click.command("bench-rtf", cls=Command)
@click.option("--bundle", type=Path, help="From export-engines.  [default: paper-random]")
@click.option("--json", "json_file", type=Path, help="Also save the results here.")
@click.option("--chunks", type=click.IntRange(1, 1_000_000), default=100, show_default=True)
@click.option("--baseline/--no-baseline", default=True, help="Also time PyTorch, as by default.")
@threads_option
@source_model_option
def bench_rtf(
    bundle: Path | None, json_file: Path | None, chunks: int, baseline: bool, threads: int | None,
    model: str | None,
) -> None:  # fmt: skip
    """Time a bundle from samples in to samples out, beside cached PyTorch eager."""
    from streamtse.bench.rtf import benchmark
    from streamtse.cli.default_bundle import default_bundle
    from streamtse.files import staged

    result = benchmark(bundle or default_bundle("paper-random"), chunks, threads, baseline, model)
    click.echo(result.text())
    if json_file:
        with staged(json_file) as draft:
            draft.write_text(json.dumps(result.as_json(), indent=2) + "\n")
