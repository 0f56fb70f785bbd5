"""`streamtse train`"""

from pathlib import Path

import click

from streamtse.cli.command import Command


@click.command(cls=Command)
@click.argument("recipe", default="starter")
@click.option("--speech", type=Path, required=True, help="A folder with a subfolder per speaker.")
@click.option("-o", "--output", type=Path, default="runs/starter", show_default=True)
@click.option("--minutes", type=float, help="Training time in all, in place of the recipe's.")
@click.option("--batch-size", type=int, help="In place of the recipe's.")
def train(
    recipe: str, speech: Path, output: Path, minutes: float | None, batch_size: int | None
) -> None:
    """Train a model by RECIPE: starter, starter-gpu or a TOML file. Rerun to resume."""
    import torch

    from streamtse.train.loop import Trainer
    from streamtse.train.recipe import load_recipe

    settings = load_recipe(recipe, minutes=minutes, batch_size=batch_size)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    click.echo(f"Training {settings.preset} on {device} for {settings.minutes:g} minutes.")
    checkpoint = Trainer(settings, speech, output, device).run()
    click.echo(f"Wrote {checkpoint}. Next: export-engines --model {checkpoint}")
