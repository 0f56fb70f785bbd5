"""Writing files and folders so that a failure leaves nothing half-written."""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SCRATCH_PREFIX = ".streamtse-"


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yield a scratch path; what is there at a clean exit replaces `destination`."""
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix=SCRATCH_PREFIX) as scratch:
        draft = Path(scratch) / destination.name
        yield draft
        if not (draft.is_dir() and destination.is_dir()):
            draft.replace(destination)
            return
        # A rename cannot replace a folder that has files in it.
        old = destination.rename(draft.with_name(draft.name + ".old"))
        try:
            draft.rename(destination)
        except BaseException:
            old.rename(destination)
            raise


def save_json(values: object, path: Path | None) -> None:
    if path:
        with staged(path) as draft:
            draft.write_text(json.dumps(values, indent=2) + "\n")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
