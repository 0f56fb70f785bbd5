"""Real TensorRT builds for sm89, which need no GPU, and their FP16 graphs run on the CPU."""

import dataclasses
import math
import os
import re
from collections import Counter

import onnx
import pytest
from support import ONE_LAYER, SMALL_SM89, assert_refused, export, tiny_model, worst_errors

from streamtse import BackendError
from streamtse.calibration.plan import calibrate
from streamtse.chunking import Chunking
from streamtse.export import bundle as exporter
from streamtse.export.parity.compare import compare
from streamtse.export.target import Target, local_device
from streamtse.export.tensorrt.engine_builder import build_engines, cache_entry
from streamtse.isolation import isolated
from streamtse.runtime.backends.registry import load_backend
from streamtse.runtime.manifest import read_manifest

pytest.importorskip("tensorrt_rtx")
pytestmark = pytest.mark.skipif(local_device() is not None, reason="the GPU tests cover this here")


def build_log(manifest, graph, build=None):
    entry = cache_entry(manifest, graph, build or manifest.engines, None)
    return entry.with_suffix(".log").read_text()


def share_of_weights(log, datatype):
    """Return a type's share of the engine's constants, leaving out the Fourier matrices."""
    sizes = Counter()
    constants = "".join(re.findall(r"Constants: \[(.*?)\], Outputs", log))
    for shape, kind in re.findall(r"Dimensions: \[([\d,]+)\].*?Datatype: (\w+)", constants):
        if "514" not in shape.split(","):
            sizes[kind] += math.prod(map(int, shape.split(",")))
    return sizes[datatype] / sizes.total()


@pytest.mark.parametrize("model", ["paper-random", "starter"])
def test_every_graph_builds_in_fp16_with_caches_in_place(bundle, model):
    folder = bundle(model, 160, "fp16", *SMALL_SM89)
    manifest = read_manifest(folder)
    assert (manifest.precision, manifest.engines.gpu) == ("fp16", "sm89")
    assert len(manifest.graphs["selm_step"].in_place) == 2 * manifest.config["selm"]["layers"]
    for graph, spec in manifest.graphs.items():
        log = build_log(manifest, graph)
        assert log.count("KVCACHE_UPDATE") == len(spec.in_place)
        for cache in spec.in_place.values():
            # An engine that copied the cache would have a layer that reads it under this name.
            assert f"Inputs: [ {{ Name: {cache}," not in log
            assert manifest.tensors[cache].dtype == "float16"
        assert share_of_weights(log, "Half") > 0.7, graph
    if model == "paper-random":
        assert build_log(manifest, "selm_step").count("LayerType") <= 102
    assert max(worst_errors(folder).values()) <= 1e-2


def test_volta_graphs_keep_to_opset_20(volta):
    for path in volta.glob("*.onnx"):
        onnx.checker.check_model(path)
        imports = onnx.load(path, load_external_data=False).opset_import
        assert [(entry.domain, entry.version) for entry in imports] == [("", 20)]


@pytest.mark.parametrize("weight_only", [False, True])
def test_int8_for_tensorrt_builds_from_symmetric_scales(tmp_path, monkeypatch, weight_only):
    monkeypatch.setattr(exporter, "has_triton", lambda: False)
    model, chunking = tiny_model(codec="envelope", **ONE_LAYER), Chunking(160, 0.32)
    plan = calibrate(model, chunking, "int8", on_gpu=True)
    target = Target("tensorrt", "sm89", "int8", weight_only=weight_only)
    manifest = exporter._write_graphs(model, chunking, target, plan, tmp_path)
    manifest = dataclasses.replace(manifest, precision="int8").write(tmp_path)
    nodes = onnx.load(tmp_path / "selm_step.onnx", load_external_data=False).graph.node
    assert any(node.op_type == "QuantizeLinear" for node in nodes) != weight_only
    build = build_engines(tmp_path, manifest, "sm89")
    assert share_of_weights(build_log(manifest, "selm_prefill", build), "Int8") > 0.3
    compare(model, load_backend(tmp_path, "cpu", 1)).require_pass()


def test_a_crash_of_the_builder_is_an_error():
    with pytest.raises(BackendError, match="building engines died"):
        isolated("building engines", os._exit, 139)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--gpu", "4090"], "such as sm89"),
        (["--gpu", "sm70"], "on the V100 itself"),
        (["--gpu", "sm90"], "does not run on sm90"),
        (["--precision", "fp16"], "Name a GPU"),
        (["--gpu", "sm89", "--backend", "onnx", "--precision", "int8"], "needs TensorRT"),
    ],
)
def test_an_impossible_target_is_refused(tmp_path, options, cause):
    assert_refused(export("--model", "tiny-random", *options, "-o", tmp_path / "b"), cause)
