"""`streamtse verify`"""

from pathlib import Path

import click

from streamtse.cli.command import Command, source_model_option


@click.command(cls=Command)
@click.argument("bundle", type=Path)
@source_model_option
def verify(bundle: Path, model: str | None) -> None:
    """Compare BUNDLE with PyTorch, stage by stage, before and after its ring wraps."""
    from streamtse.runtime.backends.choice import load_backend

    backend = load_backend(bundle, "auto", None)
    from streamtse.export.parity import compare
    from streamtse.export.source import source_model

    manifest = backend.manifest
    click.echo(f"{manifest.model}, {manifest.precision}: {backend.description}")
    report = compare(source_model(manifest, model), backend)
    click.echo(report.table())
    report.require_pass()
