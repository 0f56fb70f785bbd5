"""The `streamtse demo` command."""

from pathlib import Path

import click

from streamtse.cli.command import Command


@click.command(cls=Command)
@click.option(
    "-o", "--output", type=Path, default="demo", show_default=True, help="The folder to write to."
)
@click.option(
    "--model", default="starter", show_default=True, help="A model's name, or a checkpoint's path."
)
def demo(output: Path, model: str) -> None:
    """Mix two synthetic voices, extract each, and draw their spectrograms."""
    from streamtse.bench.demo import run_demo
    from streamtse.cli.default_bundle import bundle_or_default
    from streamtse.runtime.extractor import Extractor

    extractor = Extractor.from_backend(bundle_or_default(None, model, "auto", None))
    for name, gain in run_demo(extractor, output).items():
        click.echo(f"{output / name}: {gain:+.1f} dB SI-SDR against the mixture")
    click.echo(f"Listen to {output / 'mixture.wav'} first, and see {output / 'spectrograms.png'}.")
