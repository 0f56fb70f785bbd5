"""A manifest is checked against its types, and `fused.bin` against the kernels' layout."""

import dataclasses
import tarfile

import pytest
from support import ROOT

from streamtse import BundleError, Extractor
from streamtse.kernels.cpu import FUSED_LAYOUT
from streamtse.runtime.kernel_specs import GpuKernels, KernelCall, SubgraphCall
from streamtse.runtime.manifest import read_manifest


@pytest.fixture
def fused(tmp_path):
    """A copy of a format 1 bundle that has fused kernels."""
    with tarfile.open(ROOT / "tests/data/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "fused"


def rewrite(folder, **changes):
    return dataclasses.replace(read_manifest(folder), **changes).write(folder)


def test_a_format_1_manifest_has_layout_1_and_survives_being_written_again(fused):
    manifest = read_manifest(fused)
    assert manifest.fused.layout == 1
    assert list(map(type, manifest.fused.calls["selm_step"])) == [SubgraphCall, KernelCall]
    manifest.write(fused)
    assert read_manifest(fused) == manifest


def test_a_gpu_kernels_constants_keep_their_types(fused):
    sizes = {"WIDTH": 16, "EPS": 0.0, "RELU": True}
    source = {"function": "linear.project", "types": ["*fp16"], "sizes": sizes}
    source |= {"warps": 4, "stages": 1, "early": True}
    rewrite(fused, gpu_kernels=GpuKernels("", {}, {"a.cubin": source}))
    found = read_manifest(fused).gpu_kernels.sources["a.cubin"]["sizes"]
    assert list(map(type, found.values())) == [int, float, bool]


@pytest.mark.parametrize(
    ("layout", "cure"),
    [(FUSED_LAYOUT + 1, "Upgrade streamtse or rerun"), (FUSED_LAYOUT - 1, "Rerun")],
)
def test_another_layout_is_refused_before_any_kernel_is_loaded(fused, monkeypatch, layout, cure):
    monkeypatch.delattr("streamtse.runtime.backends.onnx_cpu.backend.OnnxBackend.__init__")
    # Another layout may also describe its weights with other fields.
    entry = dataclasses.replace(read_manifest(fused).fused, layout=layout, stacks={"selm": {}})
    rewrite(fused, fused=entry)
    with pytest.raises(BundleError, match=f"fused.bin.* layout {layout}.*{cure} `export-engines`"):
        Extractor(fused)


def test_a_value_of_the_wrong_type_is_named(fused):
    rewrite(fused, fused=dataclasses.replace(read_manifest(fused).fused, lstm=["0"]))
    with pytest.raises(BundleError, match=r"cannot be read.*Expected `int`.*fused\.lstm"):
        read_manifest(fused)
