"""The `streamtse doctor` command, which says what this machine can run and what it lacks."""

import platform
import sys
from collections.abc import Iterator
from contextlib import suppress

import click

from streamtse import __version__
from streamtse.cli.command import Command
from streamtse.errors import BackendError
from streamtse.extras import install_command

PACKAGES = [
    *("onnxruntime", "onnxruntime-gpu", "numba", "cuda-bindings", "triton", "torch"),
    *(f"{name}-cu{cuda}" for name in ("tensorrt", "tensorrt-rtx") for cuda in (12, 13)),
]


@click.command(cls=Command)
@click.option("--device", default="cuda", help="The card to report on, as cuda:N.  [default: 0]")
def doctor(device: str) -> None:
    """Report the card, driver and libraries, the backends that will work, and what to install."""
    from streamtse.runtime.backends.registry import check_device

    index, versions = check_device(device), _versions()
    click.echo(f"streamtse {__version__}, Python {platform.python_version()}, {sys.platform}")
    click.echo(f"Libraries: {', '.join(map(' '.join, versions.items())) or 'none'}")
    for line in (*_card(index), *_cpu(versions)):
        click.echo(line)


def _versions() -> dict[str, str]:
    from importlib import metadata

    versions = {}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _card(index: int) -> Iterator[str]:
    from streamtse.export.availability import REQUIREMENTS, problem_with
    from streamtse.kernels.triton.compiler import has_triton
    from streamtse.runtime.backends.cuda.device import Device

    try:
        card = Device(index)
    except BackendError as error:
        yield f"Card: none. {error}"
        return
    yield f"Card: {card.name} ({card.architecture}), {card.memory_bytes / 2**30:.0f} GiB"
    yield f"Driver: supports CUDA {card.cuda[0]}.{card.cuda[1]}"
    problems = {name: problem_with(name, card) for name in REQUIREMENTS}
    default = next((name for name, problem in problems.items() if not problem), None)
    for name, problem in problems.items():
        works = "works, and is the default" if name == default else "works"
        yield f"--backend {name}: {f'will not work. {problem}' if problem else works}"
    missing = "will not be used. On Linux, run: pip install triton"
    yield f"Kernels: {'will be tried at export' if has_triton() else missing}"


def _cpu(versions: dict[str, str]) -> Iterator[str]:
    builds = [name for name in versions if name.startswith("onnxruntime")]
    if builds[1:]:
        yield (
            "CPU: onnxruntime and onnxruntime-gpu overwrite each other. Uninstall both, and then "
            "install one."
        )
    else:
        missing = f"will not work. Run: {install_command('cpu')}"
        yield f"CPU: {'works' if builds else missing}"
    missing = f"will not work. Run: {install_command('export')}"
    yield f"Exporting: {'works' if 'torch' in versions else missing}"
