"""Drawing to a file that appears only when it is whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from streamtse.errors import SettingError
from streamtse.io.files import staged


def check_picture(path: Path) -> None:
    """Refuse a path whose suffix is not a format that can be drawn."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SettingError(f"Cannot draw {path}. Name a .png, .svg or .pdf file.")


@contextmanager
def saved_figure(path: Path, width: float, height: float) -> Iterator[Any]:
    """Yield a Matplotlib figure of this size in inches, and then save it to `path`."""
    from matplotlib.figure import Figure

    check_picture(path)
    yield (figure := Figure((width, height), layout="constrained"))
    with staged(path) as draft:
        figure.savefig(draft)
