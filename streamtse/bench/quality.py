"""SI-SDR improvement on a list of two-speaker mixtures."""

import math
from pathlib import Path
from typing import NamedTuple

import fast_bss_eval.numpy
import numpy as np
from tabulate import tabulate
from tqdm import tqdm

from streamtse.audio import read_model_rate
from streamtse.errors import AudioError, SettingError
from streamtse.runtime.extractor import Extractor
from streamtse.runtime.samples import Samples
from streamtse.runtime.voice import Voice
from streamtse.tables import SURPLUS, read_table

FILE_COLUMNS = ("target", "interferer", "reference")
MAX_SNR_DB = 100


class Case(NamedTuple):
    target: Path
    interferer: Path
    reference: Path
    snr_db: float


def si_sdr(estimate: Samples, target: Samples) -> float:
    pair = (x[None].astype(np.float64) for x in (target, estimate))
    return float(fast_bss_eval.numpy.si_sdr(*pair, zero_mean=True, clamp_db=100)[0])


def mix(target: Samples, interferer: Samples, snr_db: float) -> tuple[Samples, Samples]:
    """Cut both to the shorter, and return them with the interferer scaled to this power ratio."""
    target, interferer = target[: len(interferer)], interferer[: len(target)]
    if not (target.any() and interferer.any()):
        raise AudioError("One of a mixture's two recordings is silent. Remove its row.")
    return target, interferer * np.float32(target.std() / interferer.std() * 10 ** (-snr_db / 20))


def read_cases(path: Path) -> list[Case]:
    """Read a CSV whose paths are relative to itself."""
    return [_case(path, *row) for row in read_table(path, (*FILE_COLUMNS, "snr_db"))]


def _case(path: Path, line: int, cells: dict[str, str]) -> Case:
    if SURPLUS in cells:
        raise SettingError(cells[SURPLUS])
    try:
        named = all(cells[name] for name in FILE_COLUMNS)
        snr_db = float(cells["snr_db"].replace(",", ".")) if named else math.nan
    except ValueError:
        snr_db = math.nan
    if not abs(snr_db) <= MAX_SNR_DB:
        raise SettingError(
            f"Line {line} of {path} is {list(cells.values())}. Give it three files, and snr_db "
            f"from -{MAX_SNR_DB} to {MAX_SNR_DB}."
        )
    target, interferer, reference = (path.parent / cells[name] for name in FILE_COLUMNS)
    return Case(target, interferer, reference, snr_db)


def scores(extractor: Extractor, cases: list[Case]) -> dict[str, tuple[float, float]]:
    """The mean improvement in dB, and the share of outputs nearer the target than the other voice.

    Both ways round, because a model can score on louder targets without using the reference.
    """
    signs = {"as listed": 1, "SNR negated": -1}
    results: dict[str, list[tuple[float, bool]]] = {name: [] for name in signs}
    for case in tqdm(cases, "Scoring", unit="mixture", disable=None, leave=False):
        voice = Voice.load(case.reference)
        voices = read_model_rate(case.target), read_model_rate(case.interferer)
        for name, sign in signs.items():
            target, interferer = mix(*voices, sign * case.snr_db)
            estimate = extractor.extract(target + interferer, voice)
            score = si_sdr(estimate, target)
            gain = score - si_sdr(target + interferer, target)
            results[name].append((gain, score > si_sdr(estimate, interferer)))
    return {name: tuple(np.mean(rows, 0)) for name, rows in results.items()}


def score_table(extractor: Extractor, cases: list[Case]) -> str:
    rows = [[name, *values] for name, values in scores(extractor, cases).items()]
    headers = [f"{len(cases)} mixtures", "SI-SDR improvement, dB", "Right speaker"]
    return tabulate(rows, headers, floatfmt=["", ".2f", ".0%"])
