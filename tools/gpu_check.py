"""Runs every GPU check on this machine, and writes what happened to a report.

    python tools/gpu_check.py [FOLDER]

streamtse need not be installed, but its dependencies, pytest, pytest-xdist and psutil must be. With
no TensorRT it still runs the chunk loop, graph capture and kernels, through PyTorch.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parents[1]
CHECK_SECONDS, BENCHMARK_SECONDS = 360, 110


class Step(NamedTuple):
    """The result of one command of the check."""

    command: str
    passed: bool
    seconds: float
    output: str


def kill_with_descendants(pid: int) -> None:
    """Kill a process and all its workers, which would otherwise keep holding the GPU."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def run(deadline: float, name: str, *arguments: object) -> Step:
    """Run pytest or a streamtse command, and stop it at `deadline` (a `time.monotonic` value)."""
    began, words = time.monotonic(), list(map(str, arguments))
    module = [name] if name == "pytest" else ["streamtse", name]
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", *module, *words],
            stdout=log,
            stderr=log,
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": paths},
        )
        try:
            passed = process.wait(max(deadline - began, 1)) == 0
        except subprocess.TimeoutExpired:
            kill_with_descendants(process.pid)
            process.wait()
            passed = False
            print("Stopped: out of time.", file=log)
        log.seek(0)
        step = Step(" ".join([name, *words]), passed, time.monotonic() - began, log.read())
    print(f"{'ok' if passed else 'FAILED'} in {step.seconds:.0f} s: {step.command}", flush=True)
    return step


def main() -> None:
    """Run the GPU tests, an export, its verification and a benchmark, and write the report."""
    sys.path.insert(0, str(ROOT))
    from streamtse.export.target import local_device
    from streamtse.export.tensorrt.engine_builder import can_build_for
    from streamtse.runtime.backends.cuda.onnx_runner import has_cuda_provider

    if (card := local_device()) is None:
        sys.exit("No NVIDIA GPU was found, or cuda-bindings is not installed.")
    folder = Path(sys.argv[1] if sys.argv[1:] else "gpu-report").resolve()
    folder.mkdir(parents=True, exist_ok=True)
    deadline, has_engines = time.monotonic() + CHECK_SECONDS, can_build_for(card.architecture)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        bundle = Path(scratch) / "bundle"
        tests = pool.submit(run, deadline, "pytest", "-m", "gpu", "-n", 4, "-q", "--tb=short")
        steps = []
        if has_engines or has_cuda_provider():
            options = [
                "--model",
                "paper-random",
                "--backend",
                "tensorrt" if has_engines else "onnx",
            ]
            steps.append(run(deadline, "export-engines", *options, "-o", bundle))
            steps.append(run(deadline, "verify", bundle))
        steps.append(tests.result())  # timing starts once the card is otherwise idle
        source = ["--bundle", bundle] if bundle.exists() else ["--no-engines"]
        steps.append(
            run(deadline + BENCHMARK_SECONDS, "bench-rtf", *source, "--json", folder / "rtf.json")
        )
    sections = [f"# GPU check: {card.name} ({card.architecture})"] + [
        f"## {'Passed' if step.passed else 'FAILED'}: `{step.command}`\n\n```\n{step.output}```"
        for step in steps
    ]
    (folder / "report.md").write_text("\n\n".join(sections) + "\n")
    print(f"Wrote {folder / 'report.md'}")
    sys.exit(not all(step.passed for step in steps))


if __name__ == "__main__":
    main()
