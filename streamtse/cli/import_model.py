"""The `streamtse import` command, which converts released weights to our checkpoint format."""

from pathlib import Path
from typing import Any

import click

from streamtse.cli.command import Command
from streamtse.errors import SettingError
from streamtse.io.files import check_outputs


@click.command("import", cls=Command)
@click.argument("source", type=click.Choice(["lauratse"], False))
@click.option("--checkpoint", type=Path, help="LauraTSE's .pth file.")
@click.option("--config", type=Path, help="LauraTSE's YAML config.")
@click.option("--codec-checkpoint", type=Path, help="FunCodec's model.pth.")
@click.option("--codec-config", type=Path, help="FunCodec's config.yaml.")
@click.option(
    "--as",
    "family",
    type=click.Choice(["lauratse", "startse"], False),
    default="lauratse",
    help="startse gives an untrained StarTSE to fine-tune.",
)
@click.option("-o", "--output", type=Path, help="[default: lauratse.safetensors, or startse...]")
def import_model(source: str, family: Any, output: Path | None, **given: Path | None) -> None:
    """Convert LauraTSE's released weights. Files that are not given come from Hugging Face."""
    from streamtse.model.checkpoints.files import save_checkpoint
    from streamtse.model.checkpoints.hub import LICENCE, SOURCES, download
    from streamtse.model.checkpoints.upstream import UpstreamFiles, import_lauratse

    output = output or Path(f"{family}.safetensors")
    if output.suffix.lower() != ".safetensors":
        raise SettingError(f"Cannot write {output}. Name a file ending in .safetensors.")
    check_outputs([output], given.values())
    click.echo(LICENCE)
    files = UpstreamFiles(*(given[role] or download(role) for role in SOURCES))
    model = import_lauratse(files, family)
    save_checkpoint(model, output)
    if model.untrained:
        click.echo(f"Wrote {output}. It is untrained as StarTSE: fine-tune it before use.")
    else:
        click.echo(f"Wrote {output}. Next: export-engines --offline --model {output}")
