"""Real meetings with labelled turns. There is no clean target, so only levels are measured."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamtse.chunking import SAMPLE_RATE
from streamtse.errors import SettingError
from streamtse.evaluation.cases import MAX_SECONDS, read_listed, read_number
from streamtse.io.tables import read_table, require_whole
from streamtse.runtime.audio.samples import NOTHING, Samples
from streamtse.runtime.voice import Voice

COLUMNS = ("file", "speaker", "start_s", "end_s")
MIN_REFERENCE_SECONDS = 2
Mask = NDArray[np.bool_]


class Excerpt(NamedTuple):
    """One trial: a meeting recording, with one of the people in it as the target."""

    speaker: str
    mixture: Samples
    voice: Voice  # enrolled from what that person says alone in the other recordings
    own: Mask  # the samples in which only they speak
    others: Mask  # and those in which only others do


class Meetings:
    """Reads a table of speaker turns, with the columns `file`, `speaker`, `start_s` and `end_s`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._turns: dict[Path, dict[str, list[slice]]] = defaultdict(lambda: defaultdict(list))
        for row in read_table(path, COLUMNS):
            require_whole(row[1])
            start, end = (read_number(path, row, name, MAX_SECONDS) for name in COLUMNS[2:])
            if not 0 <= start < end:
                raise SettingError(f"Line {row[0]} of {path} must start before it ends, from 0 s.")
            span = slice(round(start * SAMPLE_RATE), math.ceil(end * SAMPLE_RATE))
            self._turns[path.parent / row[1]["file"]][row[1]["speaker"]].append(span)
        self.files = list(self._turns)

    def excerpts(self, channel: Callable[[Samples], Samples]) -> Iterator[Excerpt]:
        """Yield a trial for each person in each recording, after applying `channel` to it.

        A person is skipped unless the other recordings have enough of their speech to enrol from.
        """
        audio = {file: channel(read_listed(file)) for file in self.files}
        masks = {file: self._masks(file, len(x)) for file, x in audio.items()}
        solos: dict[str, dict[Path, Samples]] = defaultdict(dict)
        for file, people in masks.items():
            for speaker, (own, _) in people.items():
                solos[speaker][file] = audio[file][own]
        found = False
        for speaker, speech in solos.items():
            for file in speech:
                elsewhere = np.concatenate([NOTHING, *(x for k, x in speech.items() if k != file)])
                if len(elsewhere) >= MIN_REFERENCE_SECONDS * SAMPLE_RATE:
                    found = True
                    yield Excerpt(speaker, audio[file], Voice(elsewhere), *masks[file][speaker])
        if not found:
            raise SettingError(
                f"Nobody in {self._path} is in two recordings, with {MIN_REFERENCE_SECONDS} s "
                "alone in one to enrol from. Add more recordings of the same people."
            )

    def _masks(self, file: Path, samples: int) -> dict[str, tuple[Mask, Mask]]:
        speaking = {}
        for speaker, spans in self._turns[file].items():
            speaking[speaker] = mask = np.zeros(samples, bool)
            for span in spans:
                mask[span] = True
        count = np.sum(list(speaking.values()), 0)
        return {name: (x & (count == 1), ~x & (count > 0)) for name, x in speaking.items()}
