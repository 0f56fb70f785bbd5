"""`export-engines`"""

from pathlib import Path

import click

from streamtse.chunking import MAX_CONTEXT_SECONDS, Chunking
from streamtse.cli.command import Command


@click.command("export-engines", cls=Command, context_settings={"show_default": True})
@click.option("--chunk", default=560, help="Milliseconds in a chunk: a multiple of 80.")
@click.option("--model", default="starter", help="starter, paper-random or a checkpoint's path.")
@click.option("--backend", type=click.Choice(["onnx"], False), default="onnx")
@click.option("--precision", type=click.Choice(["fp32", "int8"], False), default="int8")
@click.option("--context", type=float, help="Seconds remembered.  [default: the model's own]")
@click.option("-o", "--output", type=Path, default="bundle", help="The bundle's folder.")
def export_engines(
    chunk: int, model: str, backend: str, precision: str, context: float | None, output: Path
) -> None:
    """Export a model as a bundle, and check every graph against PyTorch."""
    Chunking(
        chunk, MAX_CONTEXT_SECONDS if context is None else context
    )  # refuse before torch loads
    from streamtse.export.bundle import export_bundle

    click.echo(f"Exporting {model}: {chunk} ms chunks, {backend}, {precision}.")
    click.echo(export_bundle(model, output, chunk, precision, context).table())
    click.echo(f"Wrote {output}")
