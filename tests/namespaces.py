"""Running a program in Linux namespaces of its own, with no network."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT

UNSHARE = ("unshare", "--map-root-user", "--net", "--mount")
needs_namespaces = pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode != 0,
    reason="needs `unshare` and user namespaces, to run with no network and private mounts",
)


def run_offline(program, *arguments, setup="true", environment=os.environ, python=sys.executable):
    """Run a shell command and then a Python program, and return what they print."""
    command = [*UNSHARE, "sh", "-c", f'{setup} && exec "$@"', "sh", python, "-c", program]
    done = subprocess.run(
        [*command, *arguments], env=environment, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
