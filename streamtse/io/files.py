"""Writing files and folders so that a failure leaves nothing half-written and nothing is lost."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from streamtse.errors import SettingError

SCRATCH_PREFIX = ".streamtse-"
# In a scratch folder: the lock that its run holds, the new content, and a folder being replaced.
LOCK, DRAFTS, REPLACED = "lock", "drafts", "replaced"
Name = str | os.PathLike[str] | None


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yield a scratch path; what is there at a clean exit replaces `destination`.

    The replacement keeps the old permissions. A folder that changed meanwhile is not replaced.
    """
    if destination.exists() and not (destination.is_file() or destination.is_dir()):
        # A device or a named pipe must be written to, as a rename would remove it.
        with _scratch(Path(tempfile.gettempdir())) as scratch:
            yield (draft := scratch / DRAFTS / destination.name)
            with draft.open("rb") as source, destination.open("wb") as target:
                shutil.copyfileobj(source, target)
        return
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    contents = _contents(destination)
    with _scratch(destination.parent) as scratch:
        yield (draft := scratch / DRAFTS / destination.name)
        _keep_permissions(destination, draft)
        if not (draft.is_dir() and destination.is_dir()):
            draft.replace(destination)
            return
        # A rename cannot replace a folder that has files in it. Once moved, it gains no more.
        old = scratch / REPLACED
        try:
            destination.rename(old)
            if changed := sorted(_contents(old) - contents):
                raise SettingError(
                    f"{changed[0][0]} was saved in {destination} during this run, so the folder "
                    "was left as it is. Move that file away, or name another folder."
                )
            draft.rename(destination)
        except BaseException:
            if not destination.exists():
                old.rename(destination)
            raise


def _contents(folder: Path) -> set[tuple[str, int, int]]:
    """Return the name, size and time of change of each entry, or nothing if it is no folder."""
    paths = folder.iterdir() if folder.is_dir() else ()
    return {(path.name, path.lstat().st_size, path.lstat().st_mtime_ns) for path in paths}


def _keep_permissions(old: Path, new: Path) -> None:
    if not old.exists() or old.is_dir() != new.is_dir():
        return
    for path in new.iterdir() if new.is_dir() else ():
        _keep_permissions(old / path.name, path)
    status = old.stat()
    # Anyone may keep a group of their own, but only root may keep another owner.
    for owners in [(-1, status.st_gid), (status.st_uid, -1)] if hasattr(os, "chown") else []:
        with suppress(OSError):
            os.chown(new, *owners)
    with suppress(OSError):  # Some file systems, such as FAT, have no permissions.
        shutil.copystat(old, new)  # Unlike copymode, this keeps access control lists.
    os.utime(new)


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    """Yield a private folder. Its lock ends with the process, which tells later runs to tidy it."""
    from filelock import FileLock

    _remove_abandoned(parent)
    with tempfile.TemporaryDirectory(dir=parent, prefix=SCRATCH_PREFIX) as name:
        lock = FileLock(Path(name, LOCK), timeout=0)
        with suppress(OSError, NotImplementedError):  # With no locks, no other run can take it.
            lock.acquire()
        try:
            Path(name, DRAFTS).mkdir()
            yield Path(name)
        finally:
            lock.release()


@lru_cache(1_024)  # Listing a folder for each of a batch's outputs would take quadratic time.
def _remove_abandoned(parent: Path) -> None:
    """Delete the scratch folders of runs that were killed."""
    from filelock import FileLock

    for scratch in parent.glob(f"{SCRATCH_PREFIX}*"):
        with suppress(OSError, NotImplementedError):  # It is in use, or is another user's.
            # DRAFTS is made under the lock, so a run that is only starting is never disturbed.
            if (scratch / DRAFTS).is_dir() and not scratch.is_symlink():
                with FileLock(scratch / LOCK, timeout=0):
                    pass
                shutil.rmtree(scratch)


def identity(path: Name) -> tuple[int, int] | None:
    """Return what all the names and links of one file share, or None if there is no such file."""
    try:
        status = Path(path).stat() if path else None
    except (OSError, ValueError):
        return None
    return status and (status.st_dev, status.st_ino)


def check_outputs(outputs: Iterable[Name], inputs: Iterable[Name]) -> None:
    """Refuse an output file that is an input, is already in an input folder, or is named twice.

    Either list may hold None for an option that was not given. Inputs that are not paths, such as
    the names of built-in models, match nothing.
    """
    paths = [Path(name) for name in outputs if name]
    for index, path in enumerate(paths):
        if path.resolve() in [other.resolve() for other in paths[:index]]:
            raise SettingError(f"{path} is named for two outputs. Give each a file of its own.")
    existing = [path for path in paths if path.is_file()]
    read = {identity(name) for name in inputs} - {None} if existing else set()
    for path in existing:
        if read & {identity(place) for place in (path, *path.resolve().parents)}:
            raise SettingError(f"{path} is one of the inputs. Name another output file.")


def save_json(values: object, path: Path | None) -> None:
    """Write `values` to `path` in one atomic step. With no path, do nothing."""
    if path:
        with staged(path) as draft:
            draft.write_text(json.dumps(values, indent=2) + "\n")


def sha256(path: Path) -> str:
    """Return a file's SHA-256 in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
