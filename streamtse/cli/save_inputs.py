"""The `streamtse save-inputs` command, which lets other tools run a bundle's graphs."""

import importlib.util
from pathlib import Path

import click

from streamtse.cli.command import Command, device_option
from streamtse.errors import SettingError
from streamtse.io.files import staged


@click.command(cls=Command)
@click.argument("bundle", type=Path)
@click.option("-o", "--output", type=Path, default="inputs", help="A folder.  [default: inputs]")
@device_option
def save_inputs(bundle: Path, output: Path, device: str) -> None:
    """Save real inputs for each of BUNDLE's graphs, as GRAPH.json in Polygraphy's format."""
    if not importlib.util.find_spec("polygraphy"):
        raise SettingError("This needs Polygraphy. Run: pip install polygraphy")
    if bundle.resolve() in (output.resolve(), *output.resolve().parents):
        raise SettingError("A bundle's folder holds only the bundle. Name another with -o.")
    from polygraphy.json import to_json

    from streamtse.export.parity.graph_inputs import graph_inputs
    from streamtse.runtime.backends.registry import load_backend

    backend = load_backend(bundle, device, None)
    if backend.manifest.backend == "torch" or backend.manifest.fused:
        raise SettingError(
            f"{bundle} has no whole ONNX graphs. Export it for TensorRT, or with --precision fp32."
        )
    output.mkdir(parents=True, exist_ok=True)
    for graph, inputs in graph_inputs(backend).items():
        with staged(path := output / f"{graph}.json") as draft:
            draft.write_text(to_json([inputs]), encoding="utf-8")
        click.echo(f"Wrote {path}")
