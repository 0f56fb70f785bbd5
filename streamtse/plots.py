"""Drawing to a file that appears only when it is whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from streamtse.errors import SettingError
from streamtse.io.files import staged


def check_picture(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SettingError(f"Cannot draw {path}. Name a .png, .svg or .pdf file.")


@contextmanager
def saved_figure(path: Path, width: float, height: float) -> Iterator[Any]:
    from matplotlib.figure import Figure

    check_picture(path)
    yield (figure := Figure((width, height), layout="constrained"))
    with staged(path) as draft:
        figure.savefig(draft)
