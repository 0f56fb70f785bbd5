"""Runs every GPU check on this machine, and writes what happened to a report.

    python tools/gpu_check.py [FOLDER]

streamtse need not be installed, but its dependencies, pytest, pytest-xdist, psutil and Polygraphy
must be. With no TensorRT it checks the best backend that can use the card.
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
# 40 dB is a relative error of 1e-2. Tokens are exempt, as two close logits may change places.
COMPARISON = ["--compare", "snr", "--snr-threshold", "40", "tokens:-inf", "tokens.next:-inf"]
MODULES = {
    "pytest": ["-m", "pytest"],
    "polygraphy": ["-c", "import sys, polygraphy.tools as tools; sys.exit(tools.main())"],
}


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
    """Run a tool or a streamtse command, and stop it at `deadline` (a `time.monotonic` value)."""
    began, words = time.monotonic(), list(map(str, arguments))
    module = MODULES.get(name, ["-m", "streamtse", name])
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", *module, *words],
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


def compare_engines(deadline: float, bundle: Path, scratch: Path) -> list[Step]:
    """Have Polygraphy compare each engine with ONNX Runtime, on real inputs."""
    from streamtse.runtime.manifest import read_manifest

    manifest, steps = read_manifest(bundle), [run(deadline, "save-inputs", bundle, "-o", scratch)]
    assert manifest.engines is not None
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(manifest.engines.library != "tensorrt"))
    for graph in manifest.graphs:
        inputs, saved = ["--load-inputs", scratch / f"{graph}.json"], scratch / f"{graph}.out.json"
        reference = [bundle / f"{graph}.onnx", "--onnxrt", "--save-outputs", saved]
        engine = [bundle / f"{graph}.plan", "--model-type", "engine", "--trt"]
        engine += ["--allocation-strategy", "runtime", "--load-outputs", saved, *COMPARISON]
        steps += [run(deadline, "polygraphy", "run", *x, *inputs) for x in (reference, engine)]
    return steps


def main() -> None:
    """Run the GPU tests, an export, its verification and a benchmark, and write the report."""
    sys.path.insert(0, str(ROOT))
    from streamtse.export.availability import best_backend
    from streamtse.export.target import local_device

    if (card := local_device()) is None:
        sys.exit("No NVIDIA GPU was found, or cuda-bindings is not installed.")
    folder = Path(sys.argv[1] if sys.argv[1:] else "gpu-report").resolve()
    folder.mkdir(parents=True, exist_ok=True)
    deadline, backend = time.monotonic() + CHECK_SECONDS, best_backend(card)
    steps = [run(deadline, "doctor")]
    if backend is None:
        sys.exit(f"No backend can use this card.\n{steps[0].output}")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        bundle = Path(scratch) / "bundle"
        tests = pool.submit(run, deadline, "pytest", "-m", "gpu", "-n", 4, "-q", "--tb=short")
        steps.append(run(deadline, "export-engines", "--model", "paper-random", "-o", bundle))
        steps.append(run(deadline, "verify", bundle))
        if backend == "tensorrt" and bundle.exists():
            steps += compare_engines(deadline, bundle, Path(scratch))
        steps.append(tests.result())  # timing starts once the card is otherwise idle
        timing = "--bundle", bundle, "--json", folder / "rtf.json"
        steps.append(run(deadline + BENCHMARK_SECONDS, "bench-rtf", *timing))
    sections = [f"# GPU check: {card.name} ({card.architecture})"] + [
        f"## {'Passed' if step.passed else 'FAILED'}: `{step.command}`\n\n```\n{step.output}```"
        for step in steps
    ]
    (folder / "report.md").write_text("\n\n".join(sections) + "\n")
    print(f"Wrote {folder / 'report.md'}")
    sys.exit(not all(step.passed for step in steps))


if __name__ == "__main__":
    main()
