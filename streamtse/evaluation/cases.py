"""Reads the lists of mixtures to score, in our CSV format or as Libri2Mix's metadata."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streamtse.audio import read_model_rate
from streamtse.errors import AudioError, SettingError
from streamtse.io import librimix
from streamtse.io.tables import Row, read_table, require_whole
from streamtse.runtime.audio.samples import Samples

COLUMNS = ("target", "interferer", "reference", "snr_db")
MAX_SNR_DB, MAX_GAIN = 100, 1e5
MAX_SECONDS = 600


class Case(NamedTuple):
    """One mixture to score: its source files, their levels and the target's reference."""

    side: str  # which direction of its row this is; each side has its own table in the report
    target: Path
    interferer: Path
    reference: Path
    snr_db: float | None = None  # None leaves the level to `gains`
    gains: tuple[float, float] = (1.0, 1.0)
    mixture: Path | None = None  # given if it is not just the sources' sum, as when it has noise

    def audio(self) -> tuple[Samples, Samples, Samples]:
        """Load the target, the interferer and the mixture, all cut to the shortest of them."""
        paths = [self.target, self.interferer, *filter(None, [self.mixture])]
        signals = [read_listed(path) for path in paths]
        target, other, *mixed = (x[: min(map(len, signals))] for x in signals)
        if not (len(target) and target.std() and other.std()):
            raise AudioError(f"{self.target} or {self.interferer} is silent. Remove their row.")
        target, other = target * self.gains[0], other * self.gains[1]
        if self.snr_db is not None:
            target, other = mix(target, other, self.snr_db)
        return target, other, mixed[0] if mixed else target + other


def read_listed(path: Path) -> Samples:
    """Read a recording from a list at the model's sample rate, refusing a very long one."""
    return read_model_rate(path, _refuse_long)


def _refuse_long(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise AudioError(f"A listed recording lasts over {MAX_SECONDS} s. Cut it into utterances.")


def mix(target: Samples, interferer: Samples, snr_db: float) -> tuple[Samples, Samples]:
    """Cut both to the shorter, and return them with the interferer scaled to this power ratio."""
    target, interferer = target[: len(interferer)], interferer[: len(target)]
    return target, interferer * np.float32(target.std() / interferer.std() * 10 ** (-snr_db / 20))


def read_cases(path: Path) -> list[tuple[Case, Case]]:
    """Read a list, and return two cases for each row: as listed, and reversed.

    Reversing negates the SNR, or swaps Libri2Mix's two sources. Without it, a model could score
    well by keeping the louder voice and ignoring the reference.
    """
    rows = read_table(path, COLUMNS, otherwise=librimix.COLUMNS)
    if all(name in rows[0][1] for name in COLUMNS):
        return [_our_cases(path, row) for row in rows]
    speakers = librimix.by_speaker(path, rows)
    return [_librimix_cases(path, row, speakers) for row in rows]


def read_number(path: Path, row: Row, column: str, limit: float) -> float:
    """Parse a number in a row, with a decimal point or comma. It must be within `limit` of 0."""
    try:
        number = float(row[1][column].replace(",", "."))
    except ValueError:
        number = math.nan
    if not abs(number) <= limit:
        raise SettingError(
            f"Line {row[0]} of {path} has {row[1][column]!r} for {column}. Give a number from "
            f"-{limit:g} to {limit:g}."
        )
    return number


def _our_cases(path: Path, row: Row) -> tuple[Case, Case]:
    require_whole(cells := row[1])
    if not all(cells[name] for name in COLUMNS[:3]):
        raise SettingError(f"Line {row[0]} of {path} is {[*cells.values()]}. Give it three files.")
    target, interferer, reference = (path.parent / cells[name] for name in COLUMNS[:3])
    snr_db = read_number(path, row, "snr_db", MAX_SNR_DB)
    listed = Case("as listed", target, interferer, reference, snr_db)
    return listed, listed._replace(side="SNR negated", snr_db=-snr_db)


def _librimix_cases(
    path: Path, row: Row, speakers: dict[str, dict[str, Path]]
) -> tuple[Case, Case]:
    pair, cells = librimix.sources(path, row), row[1]
    columns = ("source_1_gain", "source_2_gain")
    if sum(name in cells for name in columns) == 1:
        raise SettingError(f"{path} has a gain for only one source. Give both columns, or neither.")
    gains = [read_number(path, row, name, MAX_GAIN) if name in cells else 1.0 for name in columns]
    mixture = path.parent / cells["mixture_path"] if cells.get("mixture_path") else None

    def case(own: int) -> Case:
        """Make source `own` the target, with its speaker's next utterance as the reference."""
        target, utterances = pair[own], speakers[pair[own].speaker]
        names = list(utterances)
        if len(names) < 2:
            raise SettingError(
                f"Speaker {target.speaker} has only one utterance in {path}, which leaves no "
                "reference. Give the whole list, and shorten it with --count."
            )
        reference = utterances[names[(names.index(target.utterance) + 1) % len(names)]]
        files = target.path, pair[1 - own].path, reference
        return Case(f"source {own + 1}", *files, None, (gains[own], gains[1 - own]), mixture)

    return case(0), case(1)
