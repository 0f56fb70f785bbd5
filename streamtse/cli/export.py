"""The `export-engines` and `streamtse build-engines` commands."""

from pathlib import Path

import click

from streamtse.chunking import MAX_CONTEXT_SECONDS, Chunking, Offline
from streamtse.cli.command import (
    Command,
    check_chunk_or_offline,
    default_model,
    limit_torch_threads,
    threads_option,
)

DEFAULT = click.core.ParameterSource.DEFAULT


@click.command("export-engines", cls=Command, context_settings={"show_default": True})
@click.option("--chunk", default=560, help="Milliseconds in a chunk: a multiple of 80.")
@click.option(
    "--offline", is_flag=True, help="Export for whole files, not chunks. StarTSE cannot do this."
)
@click.option(
    "--model",
    help="starter, startse-mimi, lauratse, a checkpoint's path, or a preset such as paper-random.  "
    "[default: starter; lauratse if --offline]",
)
@click.option(
    "--backend",
    type=click.Choice(["onnx", "tensorrt", "torch"], False),
    help="[default: the first of tensorrt, onnx and torch that can use the GPU; onnx for the CPU]",
)
@click.option("--gpu", help="An architecture such as sm89, or none.  [default: the local card]")
@click.option(
    "--precision",
    type=click.Choice(["fp32", "fp16", "int8"], False),
    help="[default: fp16 for a GPU, int8 for the CPU]",
)
@click.option(
    "--context",
    type=float,
    help="Seconds of past audio that the model attends to.  [default: the model's own]",
)
@click.option("--max-streams", type=int, help="Build for this many streams at once, in batches.")
@click.option(
    "--calibration",
    type=Path,
    help="A file or folder of speech, to calibrate activation ranges on.",
)
@click.option("-o", "--output", type=Path, default="bundle", help="The bundle's folder.")
@threads_option
def export_engines(
    chunk: int,
    offline: bool,
    model: str | None,
    backend: str | None,
    gpu: str | None,
    precision: str | None,
    context: float | None,
    max_streams: int | None,
    calibration: Path | None,
    output: Path,
    threads: int | None,
) -> None:
    """Export a model as a bundle, and check every graph against PyTorch."""
    from streamtse.export.target import choose_target

    # Bad options are refused before torch loads.
    model = model or default_model(offline)
    check_chunk_or_offline(
        offline, click.get_current_context().get_parameter_source("chunk") != DEFAULT
    )
    seconds = MAX_CONTEXT_SECONDS if context is None else context
    chunking = Offline(seconds) if offline else Chunking(chunk, seconds)
    target = choose_target(backend, gpu, precision, max_streams)
    limit_torch_threads(threads)
    from streamtse.export.bundle import export_bundle

    click.echo(f"Exporting {model} {chunking}: {target}.")
    export_bundle(
        model, output, None if offline else chunk, target, click.echo, context, calibration
    )
    click.echo(f"Wrote {output}")


@click.command(cls=Command)
@click.argument("bundle", type=Path)
@click.option("--gpu", help="An architecture such as sm89.  [default: the local card]")
def build_engines(bundle: Path, gpu: str | None) -> None:
    """Rebuild BUNDLE's TensorRT engines, if it has any, and try its kernels on the card."""
    from streamtse.export.target import parse_gpu
    from streamtse.export.tensorrt.gpu_build import rebuild

    rebuild(bundle, gpu and parse_gpu(gpu), click.echo)
    click.echo(f"Rebuilt {bundle}")
