"""The bundles that commands use when given none. Each is exported once, into the user's cache."""

import hashlib
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import platformdirs
from filelock import FileLock

import streamtse
from streamtse.errors import BundleError
from streamtse.runtime.manifest import read_manifest


def default_bundle(model: str) -> Path:
    cache = platformdirs.user_cache_path("streamtse", ensure_exists=True)
    folder = cache / f"{model}-{_fingerprint()}"
    with FileLock(cache / f"{model}.lock"):
        try:
            read_manifest(folder)
        except BundleError:
            click.echo(f"Exporting {model} to {folder}. This is done once.", err=True)
            # In another process, so that this one never holds PyTorch's memory.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                pool.submit(_export, model, folder).result()
    return folder


def _export(model: str, folder: Path) -> None:
    from streamtse.export.bundle import export_bundle

    shutil.rmtree(folder, ignore_errors=True)
    export_bundle(model, folder)


def _fingerprint() -> str:
    """Changes with the weights and with any code that shapes a bundle."""
    package, digest = Path(streamtse.__file__).parent, hashlib.sha256()
    for pattern in ("data/*", "model/*.py", "export/*.py", "calibration/*.py", "chunking.py"):
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
