"""The `streamtse` command group."""

import click

from streamtse import __version__
from streamtse.cli.bench import bench_rtf
from streamtse.cli.bench_width import bench_width
from streamtse.cli.demo import demo
from streamtse.cli.doctor import doctor
from streamtse.cli.evaluate import evaluate
from streamtse.cli.export import build_engines, export_engines
from streamtse.cli.extract import extract
from streamtse.cli.import_model import import_model
from streamtse.cli.save_inputs import save_inputs
from streamtse.cli.serve import serve
from streamtse.cli.train import train
from streamtse.cli.verify import verify

COMMANDS = [
    extract,
    serve,
    import_model,
    export_engines,
    build_engines,
    verify,
    save_inputs,
    doctor,
    evaluate,
    train,
    bench_rtf,
    bench_width,
    demo,
]


@click.group(commands=COMMANDS)
@click.version_option(__version__)
def main() -> None:
    """Extract one speaker's voice from live or recorded audio."""
