"""Our calls against standard TensorRT's real bindings, loaded over empty libraries."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

BINDINGS = Path(sys.prefix) / "tensorrt-bindings"
SYMBOLS = [
    *(f"createInfer{name}_INTERNAL" for name in ("Builder", "Refitter", "Runtime")),
    *(f"createNvOnnxParser{name}_INTERNAL" for name in ("", "Refitter")),
    *("getPluginRegistry", "getBuilderPluginRegistry", "getNvOnnxParserVersion"),
    "initLibNvInferPlugins",
]


@pytest.mark.parametrize(
    ("major", "python"),
    [("10", BINDINGS / "10/bin/python"), ("11", sys.executable)],
    ids=["10", "11"],
)
def test_our_calls_fit_the_bindings(major, python, tmp_path):
    bindings = BINDINGS / major
    if not (bindings.is_dir() and shutil.which("cc")):
        pytest.skip(
            "needs a C compiler, and `make test` to install bindings (10 needs Python 3.12)"
        )
    (tmp_path / "empty.c").write_text("".join(f"void {name}(void) {{}}\n" for name in SYMBOLS))
    for library in ("nvinfer", "nvonnxparser", "nvinfer_plugin"):
        command = ["cc", "-shared", "-fPIC", "empty.c", "-o", f"lib{library}.so.{major}"]
        subprocess.run(command, cwd=tmp_path, check=True)
    paths = {"PYTHONPATH": f"{bindings}{os.pathsep}{ROOT}", "LD_LIBRARY_PATH": str(tmp_path)}
    program = Path(__file__).parent / "simulated" / "api_check.py"
    printed = subprocess.check_output([python, program], env=os.environ | paths, text=True)
    assert printed.startswith(f"{major}.4")
    assert {"build_serialized_network", "execute_async_v3"} <= set(printed.split())
