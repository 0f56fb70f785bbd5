"""Our calls against standard TensorRT's real bindings, loaded over empty libraries."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SYMBOLS = [
    *(f"createInfer{name}_INTERNAL" for name in ("Builder", "Refitter", "Runtime")),
    *(f"createNvOnnxParser{name}_INTERNAL" for name in ("", "Refitter")),
    *("getPluginRegistry", "getBuilderPluginRegistry", "getNvOnnxParserVersion"),
    "initLibNvInferPlugins",
]


@pytest.mark.parametrize("major", ["10", "11"])
def test_our_calls_fit_the_bindings(major, tmp_path):
    bindings = Path(sys.prefix) / "tensorrt-bindings" / major
    if not (bindings.is_dir() and shutil.which("cc")):
        pytest.skip("needs a C compiler, and the bindings that `make test` installs")
    (tmp_path / "empty.c").write_text("".join(f"void {name}(void) {{}}\n" for name in SYMBOLS))
    for library in ("nvinfer", "nvonnxparser", "nvinfer_plugin"):
        command = ["cc", "-shared", "-fPIC", "empty.c", "-o", f"lib{library}.so.{major}"]
        subprocess.run(command, cwd=tmp_path, check=True)
    paths = {"PYTHONPATH": str(bindings), "LD_LIBRARY_PATH": str(tmp_path)}
    program = Path(__file__).parent / "simulated" / "api_check.py"
    printed = subprocess.check_output([sys.executable, program], env=os.environ | paths, text=True)
    assert printed.startswith(f"{major}.4")
    assert {"build_serialized_network", "execute_async_v3"} <= set(printed.split())
