"""A program that loads a bundle, uses it and forks, as a server does under gunicorn's preload."""

import os
import subprocess
import sys

import pytest

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
PROLOGUE = """
import asyncio, os, shutil, signal, sys, threading
import numpy as np
import streamtse
from streamtse.runtime.backends import registry as choice
from streamtse.runtime.backends.onnx_cpu import backend as onnx
from streamtse.runtime.backends.observed import ObservedBackend

choice.usable_cores, onnx.MIN_THREADED_BYTES = lambda: 2, 0
audio = np.random.default_rng(0).normal(0, 0.1, 32000) * np.hanning(32000)
extractor = streamtse.Extractor(sys.argv[1], threads=2)
voice = extractor.enroll(audio)

def fork(work):
    # The child leaves through the interpreter's usual exit, which runs destructors.
    if not (child := os.fork()):
        signal.alarm(120)  # a hang becomes a failure, and leaves no process behind
        work()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
"""
USE_IN_CHILDREN = """
async def call():
    async with await extractor.open_async(voice) as live:
        return np.concatenate([await live.push(audio), await live.flush()])

expected, stream = asyncio.run(call()), extractor.open(voice)
head = stream.push(audio[:20000])

def work():
    assert np.array_equal(asyncio.run(call()), expected)
    rest = stream.push(audio[20000:]), stream.flush()
    assert np.array_equal(np.concatenate([head, *rest]), expected)
    print(*(thread.name for thread in threading.enumerate()), flush=True)

fork(lambda: None)
fork(lambda: (work(), fork(lambda: None)))
assert np.array_equal(asyncio.run(call()), expected)
"""


def run_forking_program(folder, program=USE_IN_CHILDREN):
    """Return what it prints. By default, its children must match it and print their threads."""
    command = [sys.executable, "-c", PROLOGUE + program, folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
