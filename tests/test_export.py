"""`export-engines`, `verify`, and what a bundle holds."""

import dataclasses
import json
import shutil
import sys

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from support import ONE_LAYER, ROOT, assert_refused, cli, export, weights_file, worst_errors

from streamtse import BundleError, Extractor
from streamtse.chunking import DynamicAxis
from streamtse.export import bundle as exporter
from streamtse.export.onnx.trace import trace
from streamtse.runtime.manifest import TensorSpec, read_manifest

GRAPHS = {"enroll", "encoder", "selm_prefill", "selm_step", "arlm", "codec_first", "codec"}


def export_function(function, spec, largest_sizes):
    return trace(lambda state: {"y": function(state["x"])}, {"x": spec}, ["y"], 24, largest_sizes)


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x**0.5, id="square root"),
        pytest.param(lambda x: x**2, id="square"),
        pytest.param(lambda x: x / (x + 1e-12), id="tiny guard against zero"),
        pytest.param(lambda x: x.cumsum(1), id="operator that no model uses"),
        pytest.param(lambda x: x[None].permute(2, 0, 1).flatten(), id="transpose among reshapes"),
    ],
)
def test_an_exported_function_equals_pytorch(function):
    spec = TensorSpec([2, 16], "float32", DynamicAxis(1, "length"))
    model = export_function(function, spec, {"length": 16})
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    x = torch.arange(10.0).view(2, 5)
    np.testing.assert_allclose(session.run(["y"], {"x": x.numpy()})[0], function(x), rtol=1e-6)


def test_a_step_that_fixes_a_dynamic_axis_is_refused():
    spec = TensorSpec([16], "float32", DynamicAxis(0, "length"))
    with pytest.raises(Exception, match="specialized"):
        export_function(lambda x: x + torch.ones(8), spec, {"length": 16})


def test_an_export_prints_no_warnings_and_stores_no_paths(exported_in_a_process):
    """In a process of its own, as PyTorch gives some warnings only once."""
    assert (exported_in_a_process / "stderr").read_text() == ""
    assert "torch.onnx" not in (exported_in_a_process / "stdout").read_text()
    for graph in GRAPHS:
        content = (exported_in_a_process / "bundle" / f"{graph}.onnx").read_bytes()
        for trace_of_machine in (str(ROOT), sys.prefix, "pkg.torch", "pkg.onnxscript"):
            assert trace_of_machine.encode() not in content


def test_paper_random_in_int8_is_within_five_percent(bundle):
    folder = bundle("paper-random", 560, "int8", "--context", 2)
    assert max(worst_errors(folder).values()) <= 0.05
    # 105.6M values, nearly all of them one byte and stored once for all seven graphs.
    assert (folder / "weights.bin").stat().st_size < 140e6


@pytest.mark.parametrize(
    ("chunk", "config"),
    [(560, {}), (80, {}), (2000, ONE_LAYER | {"history": "none", "arlm_input": "reference"})],
    ids=["560 ms", "80 ms", "2 s, with the paper's ablations"],
)
def test_fp32_equals_the_whole_sequence_forward(bundle, chunk, config):
    errors = worst_errors(bundle(chunk=chunk, **config))
    assert errors.pop("SELM: greedy tokens") == 0
    assert len(errors) == 8
    assert max(errors.values()) <= 1e-4


def test_graphs_are_static_and_write_their_caches_in_place(bundle):
    manifest = read_manifest(bundle())
    assert set(manifest.graphs) == GRAPHS
    for name, spec in manifest.graphs.items():
        graph = onnx.load(bundle() / f"{name}.onnx").graph
        assert [value.name for value in graph.input] == spec.inputs
        for value in (*graph.input, *graph.output):
            shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
            assert shape == manifest.tensors[spec.in_place.get(value.name, value.name)].shape
            assert shape[0] == 1  # the slot axis
        writes = {n.output[0]: n.input[0] for n in graph.node if n.op_type == "TensorScatter"}
        assert writes == spec.in_place
    assert len(manifest.graphs["selm_step"].in_place) == 4


def test_verify_prints_a_table(bundle):
    result = cli("verify", bundle())
    assert result.exit_code == 0
    assert result.stdout.count(" ok") == 9


def test_verify_needs_the_same_model(bundle, tmp_path):
    other = weights_file(tmp_path / "other.safetensors", history="none")
    assert_refused(cli("verify", bundle(), "--model", other), "not the model", "--model")


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle(), tmp_path / "copy")


def miswire(folder):
    """Drop the cross-fade's state, as a fault in the exporter might."""
    manifest = read_manifest(folder)
    del manifest.graphs["codec"].updates["tail.next"]
    manifest.graphs["codec"].outputs.append("tail.next")
    manifest.write(folder)


def test_verify_fails_on_a_mismatch(copy):
    miswire(copy)
    result = cli("verify", copy)
    assert "FAILED" in result.stdout
    assert_refused(result, "disagree with PyTorch", "codec")


@pytest.mark.parametrize("faulty", [True, False])
def test_only_a_matching_export_replaces_the_old_bundle(bundle, copy, monkeypatch, faulty):
    def write_graphs(*arguments):
        shutil.copytree(bundle(), arguments[-1], dirs_exist_ok=True)
        if faulty:
            miswire(arguments[-1])
        return read_manifest(arguments[-1])

    monkeypatch.setattr(exporter, "_write_graphs", write_graphs)
    dataclasses.replace(read_manifest(copy), model="old").write(copy)
    result = export("--model", "tiny-random", "--precision", "fp32", "--gpu", "none", "-o", copy)
    assert (result.exit_code != 0) == faulty
    assert read_manifest(copy).model == ("old" if faulty else "tiny-random")
    assert list(copy.parent.iterdir()) == [copy]


def test_an_export_never_deletes_other_files(copy):
    (copy / "notes.txt").write_text("mine")
    assert_refused(export("--model", "tiny-random", "-o", copy), "notes.txt")
    assert (copy / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--chunk", 500], ["multiple of 80", "Try 480"]),
        (["--chunk", 0], ["multiple of 80"]),
        (["--chunk", 80_000], ["to 4000"]),
        (["--context", 0.1], ["context"]),
        (["--context", "nan"], ["context"]),
        (["--model", "nowhere"], ["nowhere", "starter"]),
    ],
)
def test_bad_options_leave_nothing(tmp_path, options, words):
    assert_refused(export(*options, "-o", tmp_path / "out"), *words)
    assert not any(tmp_path.iterdir())


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "not a bundle"),
        (lambda folder: (folder / "arlm.onnx").unlink(), "arlm.onnx is missing"),
        (lambda folder: (folder / "weights.bin").write_bytes(b"cut"), "weights.bin has 3 bytes"),
        (lambda folder: (folder / "manifest.json").write_text('{"form'), "cannot be read"),
        (lambda folder: (folder / "manifest.json").write_text("[]"), "cannot be read"),
        (lambda folder: edit_manifest(folder, delay_samples=0), "has been changed"),
        (lambda folder: edit_manifest(folder, format_version=99), "Upgrade streamtse"),
    ],
)
def test_a_damaged_or_newer_bundle_is_refused(copy, damage, cause):
    damage(copy)
    with pytest.raises(BundleError, match=cause):
        Extractor(copy)
    assert_refused(cli("verify", copy), cause)
