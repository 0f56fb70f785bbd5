"""No dependency reports usage. Every program here runs with no network."""

import os

import pytest
from namespaces import needs_namespaces, run_offline

from streamtse.starter import DEMO_RECORDINGS
from streamtse.telemetry import OPT_OUTS

pytestmark = needs_namespaces


@pytest.fixture
def environment(tmp_path):
    """A new user's: an empty home, and none of the variables that silence a library in CI."""
    (home := tmp_path / "home").mkdir()
    return {"HOME": str(home), "PATH": os.environ["PATH"]}


def test_extract_leaves_no_device_id_or_event_queue(bundle, environment, tmp_path):
    files = DEMO_RECORDINGS / "man.ogg", "--reference", DEMO_RECORDINGS / "man-reference.ogg"
    options = "--bundle", bundle(), "-o", tmp_path / "out.wav"
    program = "from streamtse.cli.main import main; main()"
    run_offline(program, "extract", *files, *options, environment=environment)
    assert (tmp_path / "out.wav").exists()
    assert list((tmp_path / "home").rglob("*")) == []


@pytest.mark.parametrize("first", ["streamtse", "huggingface_hub.constants"])
def test_ray_and_the_hub_client_report_nothing(environment, first):
    program = f"""
import {first}, streamtse
from huggingface_hub import constants
from ray._common.usage.usage_lib import usage_stats_enabled
print(constants.HF_HUB_DISABLE_TELEMETRY, usage_stats_enabled())
"""
    assert run_offline(program, environment=environment) == "True False"


def test_onnx_runtime_is_silenced_if_it_was_imported_first(environment):
    program = """
import onnxruntime
onnxruntime.disable_telemetry_events = lambda: print("disabled")
import streamtse
"""
    assert run_offline(program, environment=environment) == "disabled"


def test_the_users_own_choice_is_kept(environment):
    program = "import os, sys, streamtse; print(*map(os.environ.get, sys.argv[1:]))"
    chosen = {name: str(1 - int(value)) for name, value in OPT_OUTS.items()}
    printed = run_offline(program, *chosen, environment=environment | chosen)
    assert printed.split() == list(chosen.values())
