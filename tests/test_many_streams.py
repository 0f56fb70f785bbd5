"""Many streams on one model: batches, slots, limits, threads and asyncio."""

import asyncio
import dataclasses
import gc
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support import MIXTURE, ONE_LAYER, SMALL_SM89, VOICE, assert_refused, export, relative_error

from streamtse import CapacityError, Extractor, SettingError, StreamClosedError, Voice
from streamtse.runtime.backends.base import BackendBase, Capabilities
from streamtse.runtime.backends.observed import ObservedBackend
from streamtse.runtime.scheduler import Scheduler, Turn

CHUNK = 2_560
VOICES = [VOICE, Voice(MIXTURE)]
FOUR = ("--max-streams", 4)


@pytest.fixture(params=["fp32", "int8", "tensorrt", "onnx-gpu"])
def four(request, bundle):
    """What loads a backend with four slots, and its tolerance."""
    if request.param == "fp32":
        folder = bundle("tiny-random", 160, "fp32", "--context", 0.32, *FOUR)
        return lambda: Extractor(folder, threads=1).backend, 1e-4
    if request.param == "int8":
        folder = request.getfixturevalue("exported_in_a_process") / "bundle"
        return lambda: Extractor(folder, threads=1).backend, 5e-2
    pytest.importorskip("tensorrt_rtx")
    backend = request.param.removesuffix("-gpu")
    folder = bundle(None, 160, "fp16", *SMALL_SM89, "--backend", backend, *FOUR, **ONE_LAYER)
    request.getfixturevalue("simulated" if backend == "tensorrt" else "simulated_onnx_gpu")
    return lambda: Extractor(folder).backend, 1e-2


class Rounds:
    """Has the streams of a round all become ready together, as they do behind a busy model."""

    def __init__(self, backend):
        self.tokens, self.forced, self.logits, self.sizes = {}, False, {}, []
        observed = ObservedBackend(backend, self._observe)
        observed.capabilities = dataclasses.replace(observed.capabilities, workers=1)
        self.extractor = Extractor.from_backend(observed)

    def _observe(self, graph, workspace, run):
        run()
        slots = run.args[1]
        self.sizes.append(len(slots))
        for slot in slots if graph.startswith("selm") else ():
            if workspace.read("active", slot)[0]:
                key = workspace.read("samples", slot).tobytes(), workspace.read("frame", slot)[0]
                self.logits.setdefault(key, []).append(workspace.read("logits", slot))
                tokens = self.tokens.setdefault(key, workspace.read("tokens", slot))
                workspace.write("tokens", tokens, slot)

    def push(self, pairs):
        scheduler = self.extractor._scheduler
        with ThreadPoolExecutor(len(pairs)) as pool:
            with scheduler.turn():
                futures = [pool.submit(stream.push, chunk) for stream, chunk in pairs]
                while len(scheduler._waiting) < len(pairs):
                    time.sleep(0.001)
            return [future.result() for future in futures]


def test_streams_that_join_stall_and_leave_equal_their_solo_runs(four):
    rounds, limit, random = Rounds(four[0]()), four[1], np.random.default_rng(0)
    audio = [
        np.roll(MIXTURE, -7_777 * i)[: (3 + i % 4) * CHUNK].reshape(-1, CHUNK) for i in range(7)
    ]

    def opened(caller):
        return rounds.extractor.open(VOICES[caller % 2], seed=caller)

    solo = [np.concatenate([*map(opened(i).push, chunks)]) for i, chunks in enumerate(audio)]
    assert max(rounds.sizes) == 1
    streams, heard, callers = {}, {}, iter(range(7))
    while len(heard) < 7 or streams:
        while len(streams) < 4 and (caller := next(callers, None)) is not None:
            streams[caller], heard[caller] = opened(caller), []
        ready = [caller for caller in streams if random.random() < 0.8] or [min(streams)]
        outputs = rounds.push([(streams[i], audio[i][len(heard[i])]) for i in ready])
        for caller, output in zip(ready, outputs, strict=True):
            heard[caller].append(output)
            if len(heard[caller]) == len(audio[caller]):
                streams.pop(caller).close()
    assert max(rounds.sizes) == 4
    for caller, expected in enumerate(solo):
        assert relative_error(np.concatenate(heard[caller]), expected) <= limit
    assert max(relative_error(*pair) for pair in rounds.logits.values()) <= limit


def test_a_reused_slot_keeps_nothing_and_one_stream_too_many_harms_none(four):
    extractor, short = Extractor.from_backend(four[0]()), MIXTURE[: 3 * CHUNK]
    alone = extractor.extract(short, VOICE)
    streams = [extractor.open(VOICE) for _ in range(3)]
    start = streams[0].push(short[:CHUNK])
    expected = extractor.extract(short, VOICE)
    with extractor.open(VOICES[1]) as last_caller:
        last_caller.push(MIXTURE[::-1][: 4 * CHUNK] * 99)
        with pytest.raises(CapacityError, match="All 4 streams"):
            extractor.open(VOICE)
    np.testing.assert_array_equal(extractor.extract(short, VOICE), expected)
    rest = [streams[0].push(short[CHUNK:]), streams[0].flush()]
    np.testing.assert_array_equal(np.concatenate([start, *rest]), alone)


def test_nan_in_one_slot_does_not_reach_its_batch(four):
    rounds, chunks = Rounds(four[0]()), MIXTURE[: 6 * CHUNK].reshape(2, 3, -1)
    expected = [*map(rounds.extractor.open(VOICE).push, chunks[0])]
    streams = [rounds.extractor.open(VOICE) for _ in chunks]
    rounds.push([*zip(streams, chunks[:, 0], strict=True)])
    workspace = rounds.extractor._scheduler._workspaces[0]
    workspace.write("selm.0.value", np.full_like(workspace.read("selm.0.value"), np.nan), 1)
    for index in (1, 2):
        clean, hit = rounds.push([*zip(streams, chunks[:, index], strict=True)])
        assert relative_error(clean, expected[index]) <= four[1]
        assert np.isfinite(hit).all() and hit.any()


def test_ten_thousand_streams_closed_or_abandoned_leave_memory_flat(bundle):
    folder = bundle("tiny-random", 160, "fp32", "--context", 0.32, *FOUR)
    extractor, held = Extractor(folder, threads=1, max_streams=2), []
    expected = extractor.open(VOICE).push(MIXTURE[:CHUNK])
    assert expected.any()
    gc.disable()  # a slot must come back at once, not at some later collection
    tracemalloc.start()
    try:
        for count in range(10_000):
            stream = extractor.open(VOICE)
            if count % 100 == 0:
                np.testing.assert_array_equal(stream.push(MIXTURE[:CHUNK]), expected)
            else:
                assert not len(stream.push(MIXTURE[:9]))
            if count % 2:
                stream.close()
            if count % 1_000 == 999:
                held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
        gc.enable()
    assert extractor.open_streams == 0
    assert held[-1] < held[0] + 200_000


@pytest.mark.parametrize("batched", [False, True])
def test_threads_holds_however_many_callers_there_are(bundle, batched, all_threads):
    folder = bundle("tiny-random", 160, "fp32", "--context", 0.32, *FOUR) if batched else bundle()
    backend, running, most = Extractor(folder, threads=2).backend, set(), []

    def observe(graph, workspace, run):
        running.add(threading.get_ident())
        most.append(len(running))
        run()
        running.remove(threading.get_ident())

    extractor = Extractor.from_backend(ObservedBackend(backend, observe), 12)
    with ThreadPoolExecutor(12) as pool:
        outputs = list(
            pool.map(lambda _: extractor.extract(MIXTURE[:20_000], VOICE, top_k=1), range(12))
        )
    each = backend.sessions["arlm"].get().get_session_options().intra_op_num_threads
    assert max(most) * each == 2
    assert max(relative_error(output, outputs[0]) for output in outputs) <= 1e-4


def test_an_idle_stream_does_no_work(bundle):
    # In a process of its own, where no other test's threads are counted.
    program = """
import sys, time, numpy, streamtse.runtime.backends.onnx_cpu.backend
streamtse.runtime.backends.onnx_cpu.backend.MIN_THREADED_BYTES = 0
noise = numpy.random.default_rng(0).normal(0, 0.1, 32000) * numpy.hanning(32000)
extractor = streamtse.Extractor(sys.argv[1], threads=2)
stream = extractor.open(extractor.enroll(noise))
assert stream.push(noise).any()
time.sleep(0.2)
began = time.process_time()
time.sleep(1)
assert time.process_time() - began < 0.02
"""
    subprocess.run([sys.executable, "-c", program, bundle()], check=True)


def test_a_failed_batch_wakes_its_other_streams():
    manifest = SimpleNamespace(slots=2, stream_graphs=[])
    backend = BackendBase()
    backend.manifest, backend.workspace = manifest, lambda _: threading.Event()
    backend.capabilities = Capabilities(runs_all_slots=True)
    scheduler, batches = Scheduler(backend, 2), []

    def run(slot):
        with scheduler.turn(Turn(slot)) as batch:
            batches.append(len(batch))
            assert not batch

    with ThreadPoolExecutor(2) as pool, scheduler.turn():
        futures = [pool.submit(run, scheduler.take_slot()) for _ in range(2)]
        while len(scheduler._waiting) < 2:
            time.sleep(0.001)
    assert sorted(batches) == [0, 2]
    assert sum(future.exception() is not None for future in futures) == 1


def test_asyncio_streams_equal_the_blocking_form(tiny):
    async def call(seed):
        async with await tiny.open_async(VOICE, 44_100, seed) as live:
            pieces = await asyncio.gather(*map(live.push, np.array_split(MIXTURE, 99)))
            return np.concatenate([*pieces, await live.flush()])

    async def main():
        return await asyncio.gather(*map(call, range(3)))

    for seed, output in enumerate(asyncio.run(main())):
        np.testing.assert_array_equal(output, tiny.extract(MIXTURE, VOICE, 44_100, seed))


def test_a_cancelled_push_closes_its_stream(tiny):
    async def main():
        live = await tiny.open_async(VOICE)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(live.push(np.tile(MIXTURE, 3)), 1e-3)
        with pytest.raises(StreamClosedError):
            await live.push(MIXTURE)

    asyncio.run(main())


def test_a_bad_limit_is_refused(bundle, tmp_path):
    assert_refused(export("--max-streams", 0, "-o", tmp_path / "b"), "max_streams is 0")
    with pytest.raises(SettingError, match="max_streams"):
        Extractor(bundle(), max_streams=10**9)
