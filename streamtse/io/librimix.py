"""Libri2Mix's metadata, as LibriMix publishes it or writes it beside the mixtures."""

from pathlib import Path
from typing import NamedTuple

from streamtse.errors import SettingError
from streamtse.io.tables import Row, require_whole

COLUMNS = ("mixture_id", "source_1_path", "source_2_path")


class Source(NamedTuple):
    """One of the two utterances in a mixture."""

    path: Path
    utterance: str  # SPEAKER-CHAPTER-NUMBER

    @property
    def speaker(self) -> str:
        """The speaker's LibriSpeech ID."""
        return self.utterance.partition("-")[0]


def sources(path: Path, row: Row) -> tuple[Source, Source]:
    """Return the two utterances that a row of the list at `path` names."""
    line, cells = row
    require_whole(cells)
    utterances = cells["mixture_id"].split("_")
    if len(utterances) != 2 or not all([*utterances, *(cells[name] for name in COLUMNS)]):
        raise SettingError(
            f"Line {line} of {path} needs both sources' files, and a mixture_ID that joins their "
            "two utterances' names with `_`, as Libri2Mix's does."
        )
    first, second = (path.parent / cells[name] for name in COLUMNS[1:])
    return Source(first, utterances[0]), Source(second, utterances[1])


def by_speaker(path: Path, rows: list[Row]) -> dict[str, dict[str, Path]]:
    """Each speaker's utterances, once each."""
    speakers: dict[str, dict[str, Path]] = {}
    for row in rows:
        for source in sources(path, row):
            speakers.setdefault(source.speaker, {}).setdefault(source.utterance, source.path)
    return speakers
