"""mypy knows what the public API returns, and rejects wrong calls to it."""

import re
import subprocess
import sys

from support import ROOT

# A line that must be rejected ends with the code of its error.
PROGRAM = """
from collections.abc import Iterator
from typing import assert_type

import numpy as np
from numpy.typing import NDArray

from streamtse import Extractor, Stream, Voice


async def use(extractor: Extractor, floats: NDArray[np.float32], ints: NDArray[np.int16]) -> None:
    voice = assert_type(extractor.enroll(ints, 8_000, channels=2), Voice)
    assert_type(extractor.extract(floats, voice, 48_000, top_k=1), NDArray[np.float32])
    assert_type(extractor.extract(ints, voice, max_attenuation_db=20), NDArray[np.int16])
    assert_type(extractor.extract(b"", voice, pcm="f32le"), bytes)
    assert_type(extractor.extract_pieces([ints], voice), Iterator[NDArray[np.int16]])
    with extractor.open(voice) as stream:
        assert_type(stream.push(floats), NDArray[np.float32])
        assert_type(stream.push(bytearray()), bytes)
        stream.flush().misspelt  # union-attr
    of_bytes: Stream[bytes] = extractor.open(voice)
    assert_type(of_bytes.flush(), bytes)
    async with await extractor.open_async(voice, channel=0) as live:
        assert_type(await live.push(ints), NDArray[np.int16])

    extractor.extract(floats, voice, sample_rat=8_000)  # call-overload
    extractor.extract_pieces([floats], voice, pcm="mp3")  # call-overload
    extractor.enroll(floats, chanel=0)  # call-arg
    await extractor.open_async(voice, topk=1)  # call-arg
    Voice(floats, channels="2")  # arg-type
"""


def test_mypy_accepts_right_calls_and_rejects_wrong_ones(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", program]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    found = set(re.findall(r"program\.py:(\d+): error: .*\[([\w-]+)\]$", report, re.MULTILINE))
    lines = enumerate(PROGRAM.splitlines(), 1)
    expected = {(str(number), line.split("# ")[1]) for number, line in lines if "# " in line}
    assert found == expected, report
