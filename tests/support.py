"""Helpers that several test files use."""

from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from streamtse import Extractor, Voice
from streamtse.audio import read_model_rate
from streamtse.calibration.voices import synthetic_case
from streamtse.cli.bench import bench_rtf
from streamtse.cli.export import export_engines
from streamtse.cli.main import main
from streamtse.evaluation.cases import mix
from streamtse.export.parity.compare import compare
from streamtse.export.parity.source import source_model
from streamtse.model.checkpoints.files import random_model, save_checkpoint
from streamtse.model.families import FAMILIES
from streamtse.model.layers.stack import StackConfig
from streamtse.model.startse.config import PRESETS
from streamtse.runtime.backends.observed import ObservedBackend
from streamtse.starter import DEMO_RECORDINGS

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
MIXTURE, REFERENCE = synthetic_case(16_000 * 6, seed=7)
VOICE = Voice(REFERENCE)
WOMAN, MAN = mix(*(read_model_rate(DEMO_RECORDINGS / f"{x}.ogg") for x in ("woman", "man")), 0)
HER_VOICE = Voice.load(DEMO_RECORDINGS / "woman-reference.ogg")
# Short chunks and a ring of two, for GPU bundles: quick to build, and quick to wrap.
SMALL_SM89 = ("--context", 0.32, "--gpu", "sm89")
TINY = vars(PRESETS["tiny"])
# An export's cost follows its layers. Use this where another test has the same kind with two.
ONE_LAYER = {"selm": StackConfig(32, 2, 32, 1), "arlm": StackConfig(16, 2, 32, 1)}
LAURA = {"family": "lauratse", "encoder": StackConfig(16, 2, 32, 1)}


def needs_shared(name):
    return pytest.mark.skipif(
        not (SHARED / name).is_dir(), reason=f"the outside data ../shared/{name} is absent"
    )


def tiny_model(**changes):
    return random_model(FAMILIES[changes.get("family", "startse")].config(**TINY | changes))


def weights_file(path, **changes):
    save_checkpoint(tiny_model(**changes), path)
    return path


def _runner(command):
    def run(*arguments):
        return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)

    return run


cli, export, bench = _runner(main), _runner(export_engines), _runner(bench_rtf)


def assert_refused(result, *words):
    """A non-zero exit, and one line that has these words in it."""
    assert result.exit_code != 0
    (line,) = result.stderr.splitlines()
    assert line.startswith("Error: ")
    for word in words:
        assert word in line


def worst_errors(folder, device="cpu"):
    """Each stage's error, on other audio than the export was checked with."""
    backend = Extractor(folder, device, threads=1).backend
    report = compare(source_model(backend.manifest), backend, (MIXTURE, REFERENCE))
    return {row.stage: np.max(row.errors) for row in report.rows}


def relative_error(found, expected):
    return rms(found - expected) / rms(expected)


def watching(backend, graph, name, seen):
    """A backend that adds a copy of a buffer to `seen` after each run of a graph."""

    def observe(running, workspace, run):
        run()
        if running == graph:
            seen.append(workspace.read(name))

    return ObservedBackend(backend, observe)


def rms(samples):
    return float(np.sqrt(np.mean(np.square(samples, dtype=np.float64))))
