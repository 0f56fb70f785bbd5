"""Running where services run: forks, containers, read-only homes and other systems."""

import os
import shutil
import subprocess
import sys
import tempfile

import pytest
from forking import needs_fork, run_forking_program
from namespaces import needs_namespaces, run_offline
from support import MIXTURE, ROOT, VOICE, assert_refused, cli

from streamtse import BackendError, Extractor
from streamtse.starter import DEMO_RECORDINGS

FILES = DEMO_RECORDINGS / "man.ogg", "--reference", DEMO_RECORDINGS / "man-reference.ogg"
MAIN = "from streamtse.cli.main import main; main()"
KERNEL = """
from streamtse.kernels.cpu.primitives import kernel

@kernel
def double(x):
    return 2 * x
"""
CALL_KERNEL = """
import sys
sys.path.insert(0, sys.argv[1])
from doubling import double
print(double(21), "loaded" if double.stats.cache_hits else "compiled")
"""


@needs_fork
def test_a_forked_child_streams_as_its_parent_does_and_exits(bundle):
    assert "streamtse_0" in run_forking_program(bundle())


@needs_fork
def test_a_fork_in_the_middle_of_a_chunk_closes_only_that_stream(bundle):
    program = """
running, released = threading.Event(), threading.Event()
expected, backend = extractor.extract(audio, voice), ObservedBackend(extractor.backend)
shared = streamtse.Extractor.from_backend(backend)
stream = shared.open(voice)
backend.observer = lambda graph, workspace, run: (running.set(), released.wait(), run())
threading.Thread(target=stream.push, args=[audio], daemon=True).start()
running.wait()

def work():
    backend.observer = None
    assert np.array_equal(shared.extract(audio, voice), expected)
    stream.push(audio)

sys.excepthook = lambda kind, *_: (print(kind.__name__, flush=True), os._exit(0))
fork(work)
"""
    assert run_forking_program(bundle(), program) == "StreamClosedError\n"


@needs_fork
def test_a_forked_child_does_not_run_a_bundle_that_has_been_replaced(bundle, tmp_path):
    program = """
def work():
    try:
        extractor.extract(audio, voice)
    except streamtse.BundleError as error:
        print(error)

shutil.copyfile(__file__, os.path.join(sys.argv[1], "manifest.json"))
fork(work)
""".replace("__file__", repr(str(bundle(chunk=80) / "manifest.json")))
    folder = shutil.copytree(bundle(), tmp_path / "bundle")
    assert "Make a new Extractor" in run_forking_program(folder, program)


def test_a_gpu_is_refused_after_a_fork_with_the_cure(engines, simulated, monkeypatch):
    extractor = Extractor(engines)
    with monkeypatch.context() as child:
        child.setattr(os, "getpid", lambda: -1)
        for use in (lambda: extractor.extract(MIXTURE, VOICE), lambda: Extractor(engines)):
            with pytest.raises(BackendError, match="in each worker"):
                use()


@needs_namespaces
@pytest.mark.parametrize(
    "quota",
    [
        "echo 100000 100000 > cpu.max",
        "mkdir cpu && echo 50000 > cpu/cpu.cfs_quota_us && echo 100000 > cpu/cpu.cfs_period_us",
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_threads_keep_within_a_containers_quota(bundle, quota):
    program = """
import sys, streamtse
for threads in (None, 4):
    print(streamtse.Extractor(sys.argv[1], threads=threads).backend.workers)
"""
    folder = bundle("tiny-random", 160, "fp32", "--context", 0.32, "--max-streams", 4)
    setup = f"mount -t tmpfs none /sys/fs/cgroup && (cd /sys/fs/cgroup && {quota})"
    assert run_offline(program, folder, setup=setup).split() == ["1", "1"]


def test_a_small_model_runs_a_chunk_on_one_thread(bundle, monkeypatch):
    monkeypatch.setattr("streamtse.runtime.backends.registry.usable_cores", lambda: 4)
    assert Extractor(bundle(), threads=4).backend.description.endswith(", 1 thread")


@pytest.fixture
def kernel_folder(tmp_path):
    (folder := tmp_path / "source").mkdir()
    (folder / "doubling.py").write_text(KERNEL)
    return folder


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.nbi", lambda data: b""),
        ("*.nbc", lambda data: data[: len(data) // 2]),
        ("*.nbc", lambda data: data[:1_000] + bytes(500) + data[1_500:]),
    ],
    ids=["empty index", "truncated code", "zeroed code"],
)
def test_a_damaged_kernel_cache_is_rebuilt(kernel_folder, tmp_path, monkeypatch, pattern, damage):
    def call():
        command = [sys.executable, "-c", CALL_KERNEL, kernel_folder]
        return subprocess.check_output(command, text=True).strip()

    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "numba"))
    call()
    (file,) = (tmp_path / "numba").rglob(pattern)
    file.write_bytes(damage(file.read_bytes()))
    assert [call(), call()] == ["42 compiled", "42 loaded"]


@pytest.fixture
def homeless(tmp_path):
    """The environment of a service account."""
    (temporary := tmp_path / "tmp").mkdir()
    return {"HOME": os.devnull, "TMPDIR": str(temporary), "PATH": os.environ["PATH"]}


@needs_namespaces
def test_kernels_are_cached_with_no_home_and_a_read_only_package(kernel_folder, homeless):
    setup = f"mount --bind -o ro {kernel_folder} {kernel_folder}"
    printed = [
        run_offline(CALL_KERNEL, kernel_folder, setup=setup, environment=homeless) for _ in range(2)
    ]
    assert printed == ["42 compiled", "42 loaded"]


@needs_namespaces
def test_extract_exports_its_default_bundle_with_no_home(homeless, tmp_path):
    run_offline(MAIN, "extract", *FILES, "-o", tmp_path / "out.wav", environment=homeless)
    assert (tmp_path / "out.wav").exists()
    (cache,) = (tmp_path / "tmp").glob("streamtse-cache-*")
    assert (cache.stat().st_mode & 0o777, len(list(cache.glob("*/manifest.json")))) == (0o700, 1)


@needs_namespaces
def test_a_default_bundle_in_a_read_only_cache_is_used(starter_bundle, homeless, tmp_path):
    cache = starter_bundle.parents[1]
    run_offline(
        MAIN,
        *("extract", *FILES, "-o", tmp_path / "out.wav"),
        setup=f"mount --bind -o ro {cache} {cache}",
        environment=homeless | {"XDG_CACHE_HOME": str(cache)},
    )
    assert (tmp_path / "out.wav").exists()
    assert not list((tmp_path / "tmp").glob("streamtse-cache-*"))


@pytest.mark.skipif(sys.platform != "linux", reason="sets Linux's cache variable")
def test_a_temporary_cache_that_others_can_write_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (planted := tmp_path / f"streamtse-cache-{os.geteuid()}").mkdir()
    planted.chmod(0o777)
    result = cli("extract", *FILES, "-o", tmp_path / "out.wav")
    assert_refused(result, "private folder", "XDG_CACHE_HOME")


def test_the_benchmark_runs_without_the_modules_that_windows_lacks(bundle):
    program = """
import os, sys
import psutil, streamtse.cli.main  # libraries choose their imports by the platform's name
sys.modules.update(dict.fromkeys(["resource", "fcntl", "pwd", "grp", "termios"]))
vars(os).pop("sched_getaffinity", None)
streamtse.cli.main.main()
"""
    options = ["bench-rtf", "--bundle", bundle(), "--count", "1", "--no-baseline"]
    said = subprocess.check_output([sys.executable, "-c", program, *options], text=True, cwd=ROOT)
    assert "RTF" in said
