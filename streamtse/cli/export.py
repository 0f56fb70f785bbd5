"""`export-engines` and `streamtse build-engines`"""

from pathlib import Path

import click

from streamtse.chunking import MAX_CONTEXT_SECONDS, Chunking
from streamtse.cli.command import Command


@click.command("export-engines", cls=Command, context_settings={"show_default": True})
@click.option("--chunk", default=560, help="Milliseconds in a chunk: a multiple of 80.")
@click.option("--model", default="starter", help="starter, paper-random or a checkpoint's path.")
@click.option(
    "--backend",
    type=click.Choice(["onnx", "tensorrt"], False),
    help="[default: tensorrt for a GPU, onnx for the CPU]",
)
@click.option("--gpu", help="An architecture such as sm89, or none.  [default: the local card]")
@click.option(
    "--precision",
    type=click.Choice(["fp32", "fp16", "int8"], False),
    help="[default: fp16 for a GPU, int8 for the CPU]",
)
@click.option("--context", type=float, help="Seconds remembered.  [default: the model's own]")
@click.option("--calibration", type=Path, help="Speech to measure ranges on: a file or folder.")
@click.option("-o", "--output", type=Path, default="bundle", help="The bundle's folder.")
def export_engines(
    chunk: int, model: str, backend: str | None, gpu: str | None, precision: str | None,
    context: float | None, calibration: Path | None, output: Path,
) -> None:  # fmt: skip
    """Export a model as a bundle, and check every graph against PyTorch."""
    from streamtse.export.target import choose_target

    # Bad options are refused before torch loads.
    Chunking(chunk, MAX_CONTEXT_SECONDS if context is None else context)
    target = choose_target(backend, gpu, precision)
    from streamtse.export.bundle import export_bundle

    click.echo(f"Exporting {model} in {chunk} ms chunks: {target}.")
    export_bundle(model, output, chunk, target, click.echo, context, calibration)
    click.echo(f"Wrote {output}")


@click.command(cls=Command)
@click.argument("bundle", type=Path)
@click.option("--gpu", help="An architecture such as sm89.  [default: the local card]")
def build_engines(bundle: Path, gpu: str | None) -> None:
    """Rebuild BUNDLE's TensorRT engines and kernels from its graphs. Needs no PyTorch."""
    from streamtse.export.gpu_build import rebuild
    from streamtse.export.target import parse_gpu

    rebuild(bundle, gpu and parse_gpu(gpu), click.echo)
    click.echo(f"Rebuilt {bundle}")
