"""A new backend needs only its own code and one registration."""

import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import MIXTURE, VOICE

from streamtse import BackendError, Extractor, SettingError
from streamtse.runtime.backends import registry
from streamtse.runtime.backends.base import BackendBase, BackendEntry, Capabilities, corner
from streamtse.runtime.manifest import GraphSpec, Manifest
from streamtse.runtime.tensor_spec import TensorSpec
from streamtse.specs import CodecSpec

CHUNK, SLOTS = 1_280, 3
MANIFEST = Manifest(
    model="halve",
    weights_sha256="",
    config={"reference_seconds": 1},
    chunk_ms=80,
    context_seconds=1,
    delay_samples=0,
    codec=CodecSpec("none", 16_000, CHUNK, 0, 1, 1),
    top_k=1,
    precision="fp32",
    tensors={
        "reference": TensorSpec([1, 16_128], "float32"),
        "reference_frames": TensorSpec([1], "int64"),
        "samples": TensorSpec([SLOTS, CHUNK], "float32"),
        "uniform": TensorSpec([SLOTS, 1, 1], "float32"),
        "top_k": TensorSpec([SLOTS], "int64"),
        "active": TensorSpec([SLOTS], "int64"),
        "output": TensorSpec([SLOTS, CHUNK], "float32"),
    },
    graphs={
        "enroll": GraphSpec(["reference", "reference_frames"], [], {}, {}),
        "halve": GraphSpec(["samples", "uniform", "top_k", "active"], ["output"], {}, {}),
    },
    programs={"enroll": ["enroll"], "first": ["halve"], "next": ["halve"]},
    starts={},
    slots=SLOTS,
)


class NumpyBackend(BackendBase):
    description = "NumPy"

    def __init__(self, manifest, capabilities):
        self.manifest, self.capabilities, self.runs = manifest, capabilities, []

    def workspace(self, graphs):
        return NumpyWorkspace(self.manifest.buffers(graphs), self.runs)


class NumpyWorkspace:
    def __init__(self, buffers, runs):
        self.arrays = {name: np.zeros(spec.shape, spec.dtype) for name, spec in buffers.items()}
        self.runs = runs

    def clear(self, slot):
        for array in self.arrays.values():
            array[slot] = 0

    def write(self, name, values, slot=0):
        self.arrays[name][corner(values.shape, slot)] = values

    def run(self, graphs, slots=range(1)):
        if "halve" in graphs:
            self.runs.append(slots)
            self.arrays["output"][slots] = self.arrays["samples"][slots] / 2

    def read(self, name, slot=0):
        return self.arrays[name][slot : slot + 1].copy()


def register(is_target_of=lambda _: False, **declared):
    capabilities = Capabilities(**declared)

    def load(folder, manifest, index, threads):
        return NumpyBackend(manifest, capabilities)

    registry.register(BackendEntry("numpy", capabilities, load, is_target_of))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "BACKENDS", dict(registry.BACKENDS))
    MANIFEST.write(tmp_path)
    return tmp_path


@pytest.mark.parametrize("device", ["numpy", "auto"])
def test_a_registered_backend_runs_a_bundle(folder, device):
    register(lambda manifest: manifest.model == "halve")
    output = Extractor(folder, device, threads=1).extract(MIXTURE, VOICE)
    np.testing.assert_array_equal(output, MIXTURE / 2)


@pytest.mark.parametrize(
    ("runs_all_slots", "runs"), [(True, {range(3)}), (False, {range(1), range(2, 3)})]
)
def test_batches_follow_what_the_backend_declares(folder, runs_all_slots, runs):
    register(runs_all_slots=runs_all_slots)
    extractor = Extractor(folder, "numpy", threads=1)
    streams, scheduler = [extractor.open(VOICE) for _ in range(SLOTS)], extractor._scheduler
    with ThreadPoolExecutor(2) as pool, scheduler.turn():
        futures = [pool.submit(stream.push, MIXTURE[:CHUNK]) for stream in streams[::2]]
        while len(scheduler._waiting) < 2 and not any(future.done() for future in futures):
            time.sleep(0.001)
    assert [len(future.result()) for future in futures] == [CHUNK, CHUNK]
    assert set(extractor.backend.runs) == runs


def test_dynamic_shapes_are_refused_by_a_backend_that_lacks_them(folder):
    register(dynamic_shapes=False)
    dataclasses.replace(MANIFEST, sizes={"frames": [1, 2, 3]}).write(folder)
    with pytest.raises(BackendError, match="dynamic shapes, which the numpy backend cannot run"):
        Extractor(folder, "numpy")


def test_a_registered_name_is_offered_and_cannot_be_taken_twice(folder):
    register()
    with pytest.raises(SettingError, match="Choose auto, cpu, cuda, cuda:N or numpy"):
        Extractor(folder, "numpy:1")
    with pytest.raises(SettingError, match="already a device named 'numpy'"):
        register()
