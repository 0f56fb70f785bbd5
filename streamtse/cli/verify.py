"""The `streamtse verify` command, which checks a bundle against its PyTorch model."""

from pathlib import Path

import click

from streamtse.cli.command import (
    Command,
    device_option,
    limit_torch_threads,
    source_model_option,
    threads_option,
)


@click.command(cls=Command)
@click.argument("bundle", type=Path)
@device_option
@source_model_option
@threads_option
def verify(bundle: Path, device: str, model: str | None, threads: int | None) -> None:
    """Compare BUNDLE with PyTorch, stage by stage, before and after its KV caches wrap around."""
    from streamtse.runtime.backends.registry import load_backend

    backend = load_backend(bundle, device, threads)
    limit_torch_threads(threads)
    from streamtse.export.parity.compare import compare
    from streamtse.export.parity.source import source_model

    manifest = backend.manifest
    click.echo(f"Model: {manifest.model}")
    report = compare(source_model(manifest, model), backend)
    click.echo(report.text())
    report.require_pass()
