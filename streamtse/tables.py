"""CSV lists as people save them: any common separator, letter case, blank rows or a title."""

import csv
from pathlib import Path

from streamtse.errors import SettingError

MAX_BYTES = 100_000_000
Row = tuple[int, dict[str, str]]  # a line's number, and its cells by column


def read_lines(path: Path) -> list[str]:
    if path.stat().st_size > MAX_BYTES:
        raise SettingError(f"{path} is over {MAX_BYTES // 10**6} MB. Split it into shorter lists.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise SettingError(f"{path} is not UTF-8 text. Save it again as UTF-8.")
    return text.split("\n")


def read_table(
    path: Path, required: tuple[str, ...], aliases: dict[str, str] | None = None
) -> list[Row]:
    """The rows under the first line that names the `required` columns."""
    lines = read_lines(path)
    try:
        for number, line in enumerate(lines):
            for separator in ",;\t":
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                header = [cell.strip().lower() for cell in cells]
                header = [(aliases or {}).get(name, name) for name in header]
                if set(required) <= set(header):
                    return _rows(path, header, separator, lines[number + 1 :], number + 2)
    except csv.Error as error:
        raise SettingError(f"{path} is not a CSV list ({error}). Check its quotes.") from error
    raise SettingError(f"{path} has no header line. Name the columns {', '.join(required)}.")


def _rows(path: Path, header: list[str], separator: str, lines: list[str], first: int) -> list[Row]:
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise SettingError(f"{path} has two columns for {twice[0]}. Remove one.")
    rows = []
    for number, cells in enumerate(
        csv.reader(lines, delimiter=separator, skipinitialspace=True), first
    ):
        cells = [cell.strip() for cell in cells]
        if any(cells[len(header) :]):
            raise SettingError(
                f"Line {number} of {path} has {len(cells)} cells, but the header has "
                f"{len(header)}. Put quotes around cells that hold {separator!r}."
            )
        if any(cells):
            rows.append((number, dict(zip(header, cells + [""] * len(header), strict=False))))
    if not rows:
        raise SettingError(f"{path} lists no mixtures. Add a row for each.")
    return rows
