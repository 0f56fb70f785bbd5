"""`streamtse`"""

import click

from streamtse import __version__
from streamtse.cli.demo import demo
from streamtse.cli.evaluate import evaluate
from streamtse.cli.export import build_engines
from streamtse.cli.extract import extract
from streamtse.cli.import_model import import_model
from streamtse.cli.serve import serve
from streamtse.cli.train import train
from streamtse.cli.verify import verify


@click.group(commands=[extract, serve, import_model, verify, build_engines, evaluate, train, demo])
@click.version_option(__version__)
def main() -> None:
    """Streaming target speaker extraction. See also export-engines and bench-rtf."""
