import dataclasses
import gc
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from shortcuts import shorten_exports, shorten_triton_interpreter
from support import LAURA, ONE_LAYER, SMALL_SM89, export, weights_file

from streamtse import Extractor
from streamtse.runtime.backends.cuda import backend as cuda_backend
from streamtse.runtime.backends.cuda.kernel_runner import Kernels
from streamtse.runtime.manifest import read_manifest
from streamtse.starter import STARTER_BUNDLE

# Triton is for Linux only.
collect_ignore = (
    [] if importlib.util.find_spec("triton") else ["test_kernels.py", "test_mimi_on_a_gpu.py"]
)
settings.register_profile("quick", max_examples=20, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
# Two workers run side by side, and tiny models gain nothing from threads.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # exports compile in a process of their own
    shorten_triton_interpreter()
shorten_exports()


@pytest.fixture(scope="session", autouse=True)
def quick_garbage_collection():
    """Keep the collector from walking all that the test files imported, half a second each time."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """One folder for all of a run's workers. It is also the commands' cache."""
    folder = tmp_path_factory.getbasetemp()
    return folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder


@pytest.fixture(scope="session", autouse=True)
def private_cache(shared_folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(shared_folder / "cache"))
        yield


@pytest.fixture(scope="session")
def bundle(shared_folder):
    """Export through the command line, once for each set of options."""

    def make(model="tiny-random", chunk=560, precision="fp32", *options, **config):
        chunking = ("--chunk", chunk) if chunk else ("--offline",)
        options = options if "--gpu" in options else (*options, "--gpu", "none")
        key = [None if config else model, chunk, precision, options, sorted(config.items())]
        name = hashlib.sha256(repr(key).encode()).hexdigest()
        folder = shared_folder / name
        with FileLock(shared_folder / f"{name}.lock"):
            if not folder.exists():
                source = weights_file(shared_folder / f"{name}.st", **config) if config else model
                arguments = ("--model", source, *chunking, "--precision", precision, *options)
                result = export(*arguments, "-o", folder)
                assert result.exit_code == 0, result.output
        return folder

    return make


@pytest.fixture(scope="session")
def exported_in_a_process(shared_folder):
    """A tiny INT8 `bundle` for four streams, beside the `stdout` and `stderr` of its export."""
    folder = shared_folder / "exported-in-a-process"
    program = "from streamtse.cli.export import export_engines; export_engines()"
    options = "--model tiny-random --chunk 160 --context 0.32 --max-streams 4 --gpu none"
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "bundle").exists():
            folder.mkdir(exist_ok=True)
            command = [sys.executable, "-c", program, *options.split(), "-o", folder / "bundle"]
            with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
                result = subprocess.run(command, stdout=stdout, stderr=stderr)
            assert result.returncode == 0, (folder / "stderr").read_text()
    return folder


@pytest.fixture(scope="session")
def tiny(bundle):
    return Extractor(bundle(), threads=1)


@pytest.fixture(scope="session")
def starter():
    """The shipped graphs, for 560 ms chunks."""
    return Extractor(threads=1)


@pytest.fixture(scope="session")
def quick_starter():
    """The shipped graphs, for 80 ms chunks."""
    return Extractor(threads=1, chunk_ms=80)


@pytest.fixture(scope="session")
def starter_bundle():
    return STARTER_BUNDLE


@pytest.fixture
def simulated(monkeypatch):
    """A simulated sm89 card with TensorRT-RTX. The test must leave nothing allocated on it."""
    real = pytest.importorskip("tensorrt_rtx")
    from simulated.driver import Driver, placeholder_cubins
    from simulated.libraries import TensorRT

    driver = Driver()
    driver.tensorrt = TensorRT(driver, real)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", driver)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", driver.tensorrt)
    load_engines, load_kernels = cuda_backend.load_engines, Kernels.__init__

    # A plan or a cubin is opaque, so the simulator is told what each was made from.
    def engines(folder, *arguments):
        for plan in folder.glob("*.plan"):
            driver.tensorrt.graphs[plan.read_bytes()] = plan.with_suffix(".onnx")
        return load_engines(folder, *arguments)

    def kernels(loaded, folder, specs, *arguments):
        for cubin, source in specs.sources.items():
            driver.kernel_sources[(folder / cubin).read_bytes()] = source
        load_kernels(loaded, folder, specs, *arguments)

    monkeypatch.setattr(cuda_backend, "load_engines", engines)
    monkeypatch.setattr(Kernels, "__init__", kernels)
    # A subprocess would not see this card. test_kernels.py compiles real cubins.
    for module in ("export.kernel_choice", "bench.rtf"):
        monkeypatch.setattr(f"streamtse.{module}.isolated", lambda _, call, *given: call(*given))
    monkeypatch.setattr("streamtse.export.tensorrt.gpu_build.write_cubins", placeholder_cubins)
    monkeypatch.setattr("streamtse.runtime.backends.pytorch.cards.torch_runs_on", lambda _: False)
    yield driver
    gc.collect()
    assert (driver.live, driver.retained, driver.contexts) == ({}, 0, [])


@pytest.fixture
def simulated_onnx_gpu(simulated, monkeypatch):
    import onnxruntime  # only after streamtse, which turns its telemetry off
    from simulated.libraries import any_session

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime, "InferenceSession", partial(any_session, simulated))
    return simulated


@pytest.fixture(scope="session")
def engines(bundle):
    """A tiny bundle with real TensorRT engines for sm89."""
    pytest.importorskip("tensorrt_rtx")
    return bundle("tiny-random", 160, "fp16", *SMALL_SM89)


@pytest.fixture(scope="session")
def volta(bundle):
    """Opset-20 graphs, as both the V100 and ONNX Runtime's CUDA provider use."""
    options = ("--context", 0.32, "--backend", "onnx", "--gpu", "sm70")
    return bundle("tiny-random", 160, "fp16", *options, codec="envelope", **ONE_LAYER)


@pytest.fixture
def all_fused(monkeypatch):
    """Have INT8 exports use the CPU's kernels for tiny models too. That takes a third as long."""
    monkeypatch.setattr("streamtse.calibration.plan.MIN_FUSED_WEIGHTS", 0)


@pytest.fixture
def laura_for_gpu(bundle, tmp_path):
    """Graphs with dynamic axes for ONNX Runtime's CUDA provider, from the export for TensorRT."""
    pytest.importorskip("tensorrt_rtx")
    built = bundle(None, None, "fp16", "--context", 2, "--gpu", "sm89", **LAURA, **ONE_LAYER)
    folder = shutil.copytree(built, tmp_path / "lauratse")
    dataclasses.replace(read_manifest(folder), backend="onnx", engines=None).write(folder)
    return folder


@pytest.fixture
def all_threads(monkeypatch):
    """Give even a tiny model all the threads that it asks for, however few cores there are."""
    monkeypatch.setattr("streamtse.runtime.backends.registry.usable_cores", lambda: 256)
    monkeypatch.setattr("streamtse.runtime.backends.onnx_cpu.backend.MIN_THREADED_BYTES", 0)


@pytest.fixture
def hub(monkeypatch):
    """For tests that download. The client overflows on a timeout of weeks, which some hosts set."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 300)


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
