"""`streamtse extract`"""

from pathlib import Path

import click

from streamtse.cli.command import Command, device_option, threads_option


@click.command(cls=Command)
@click.argument("mixture", type=Path)
@click.option("--reference", type=Path, required=True, help="About 5 s of the person alone.")
@click.option(
    "-o", "--output", type=Path, required=True, help="A .wav, .flac, .ogg, .opus or .mp3."
)
@click.option("--bundle", type=Path, help="From export-engines.  [default: the starter model]")
@device_option
@threads_option
def extract(
    mixture: Path,
    reference: Path,
    output: Path,
    bundle: Path | None,
    device: str,
    threads: int | None,
) -> None:
    """Write the reference speaker's voice in MIXTURE to a file."""
    from streamtse.cli.extract_file import extract_file

    model = extract_file(mixture, reference, output, bundle, device, threads)
    click.echo(f"Wrote {output} with the model {model}.")
