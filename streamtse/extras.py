"""Tells the user how to install one of the package's extras."""

import re

CPU_TORCH = "pip install torch --index-url https://download.pytorch.org/whl/cpu"


def install_command(extra: str) -> str:
    """Return a pip command that works in any folder, however streamtse was installed.

    It names the extra's own packages. streamtse is not on PyPI, so a command that named it could
    fetch a stranger's package.
    """
    from importlib import metadata  # slow to import, and needed only for errors

    try:
        requirements = metadata.requires("streamtse") or []
    except metadata.PackageNotFoundError:
        requirements = []
    marker = rf"""(.*?)(?:;| and) extra == ['"]{re.escape(extra)}['"]"""
    packages = [f'"{found[1]}"' for line in requirements if (found := re.fullmatch(marker, line))]
    # With no metadata, this is a clone that was never installed.
    return "pip install " + (" ".join(packages) or f'".[{extra}]"')
