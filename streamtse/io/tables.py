"""CSV lists as people save them: any common encoding or separator, blank rows or a title."""

import csv
import itertools
import math
import os
import re
from pathlib import Path

from streamtse.errors import SettingError

MAX_BYTES, MAX_TITLE_LINES = 100_000_000, 100
# In order of preference. A list has too few accented letters to tell more code pages apart.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
SURPLUS = "SURPLUS"  # no column's name, as those are in lower case
Row = tuple[int, dict[str, str]]  # a line's number, and its cells by column


def read_lines(path: Path) -> list[str]:
    """Return a text file's lines, in whichever of the common encodings it has."""
    if path.stat().st_size > MAX_BYTES:
        raise SettingError(f"{path} is over {MAX_BYTES // 10**6} MB. Split it into shorter lists.")
    from charset_normalizer import from_bytes

    # File names are not prose, so no reading is rejected for looking unlike it.
    readings = from_bytes(path.read_bytes(), cp_isolation=ENCODINGS, threshold=math.inf)
    reading = min(readings, key=lambda x: ENCODINGS.index(x.encoding), default=None)
    if reading is None or "\0" in (text := str(reading)):
        raise SettingError(f"{path} is not a text file. Save it as CSV, in UTF-8.")
    return re.split(r"\r\n?|\n", text.removeprefix("\ufeff"))


def with_slashes(cell: str, folder: Path) -> str:
    """Read backslashes as Windows does, unless a file in `folder` really has that name."""
    is_windows_path = "\\" in cell and not os.path.lexists(folder / cell)
    return cell.replace("\\", "/") if is_windows_path else cell


def read_table(
    path: Path,
    required: tuple[str, ...],
    optional: tuple[str, ...] = (),
    aliases: dict[str, str] | None = None,
    otherwise: tuple[str, ...] = (),
) -> list[Row]:
    """The rows under a header that names all of `required`, or else all of `otherwise`.

    A row with too many cells has the fault under SURPLUS.
    """
    lines = read_lines(path)

    def header(place: tuple[int, str]) -> list[str]:
        cells = next(csv.reader([lines[place[0]]], delimiter=place[1], skipinitialspace=True), [])
        names = ("_".join(cell.lower().split()) for cell in cells)
        return [(aliases or {}).get(name, name) for name in names]

    try:
        places = itertools.product(range(min(len(lines), MAX_TITLE_LINES)), ",;\t")
        known = {*required, *optional, *otherwise}
        best = max(places, key=lambda place: len(known & {*header(place)}))
        kind = max(required, otherwise, key=lambda names: len({*names} & {*header(best)}))
        if missing := [name for name in kind if name not in header(best)]:
            raise SettingError(f"{path} has no header that names {', '.join(missing)}. Add it.")
        return _rows(path, header(best), best[1], lines, best[0] + 1)
    except csv.Error as error:
        raise SettingError(f"{path} is not a CSV list ({error}). Check its quotes.") from error


def require_whole(cells: dict[str, str]) -> None:
    """Refuse a row that had more cells than the header."""
    if SURPLUS in cells:
        raise SettingError(cells[SURPLUS])


def _rows(path: Path, header: list[str], separator: str, lines: list[str], first: int) -> list[Row]:
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise SettingError(f"{path} has two columns for {twice[0]}. Remove one.")
    rows, text = [], (line + "\n" for line in lines[first:])
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
    for cells in reader:
        number = first + reader.line_num
        cells = [with_slashes(cell.strip(), path.parent) for cell in cells]
        row = dict(zip(header, cells + [""] * len(header), strict=False))
        if any(cells[len(header) :]):
            row[SURPLUS] = (
                f"Line {number} of {path} has {len(cells)} cells, but the header has "
                f"{len(header)}. Put quotes around cells that hold {separator!r}."
            )
        if any(cells):
            rows.append((number, row))
    if not rows:
        raise SettingError(f"{path} lists no mixtures. Add a row for each.")
    return rows
