"""tools/gpu_check.py cleans up after a step that runs out of time."""

import runpy
import subprocess
import sys

import psutil
from support import ROOT

WORKER = "import time; print('started', flush=True); time.sleep(60)"
PARENT = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {WORKER!r}])"


def test_killing_a_step_also_kills_its_workers():
    kill = runpy.run_path(ROOT / "tools/gpu_check.py")["kill_with_descendants"]
    with psutil.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline().strip() == b"started"
        kill(parent.pid)
        # The worker shares this pipe, so it closes only when both processes have ended.
        assert parent.communicate(timeout=20)[0] == b""
    assert parent.returncode != 0
