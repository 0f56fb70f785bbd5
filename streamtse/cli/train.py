"""The `streamtse train` command."""

from pathlib import Path
from typing import Any

import click

from streamtse.cli.command import Command


@click.command(cls=Command)
@click.argument("recipe", default="starter")
@click.option(
    "--speech",
    type=Path,
    required=True,
    help="A folder with a subfolder per speaker, or a Libri2Mix list.",
)
@click.option("--rooms", help="A folder of impulse responses, in place of the recipe's.")
@click.option("--noise", help="A folder of noise and music, in place of the recipe's.")
@click.option("-o", "--output", type=Path, help="[default: runs/RECIPE]")
@click.option("--start-from", help="A model or checkpoint, in place of the recipe's.")
@click.option("--minutes", type=float, help="Total training time, in place of the recipe's.")
@click.option("--steps", type=int, help="Total steps, in place of the recipe's.")
@click.option(
    "--batch-size", type=int, help="The batch size of each process, in place of the recipe's."
)
def train(recipe: str, speech: Path, output: Path | None, **overrides: Any) -> None:
    """Train a model. Run the same command again to resume.

    RECIPE is starter, paper, another built-in recipe, or the path of a TOML file.
    """
    from streamtse.train.recipe import load_recipe

    settings = load_recipe(recipe, **overrides)
    from streamtse.train.loop import Trainer

    Trainer(settings, speech, output or Path("runs", Path(recipe).stem), click.echo).run()
