"""Finds a writable folder for exported bundles, imported weights and compiled kernels."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

from streamtse.errors import SettingError


def user_cache() -> Path | None:
    """Return the user's own cache folder, which may be absent or read-only, if there is a home."""
    with suppress(RuntimeError):
        if (folder := platformdirs.user_cache_path("streamtse")).is_absolute():
            return folder
    return None


def writable_cache() -> Path:
    """Return the user's cache folder or, if that cannot be written, a private temporary one."""
    with suppress(OSError):
        if folder := user_cache():
            folder.mkdir(parents=True, exist_ok=True)
            return _check_writable(folder)
    try:
        return _check_writable(_private_temporary_folder())
    except OSError as error:
        raise SettingError(
            "Neither the user's cache folder nor a temporary one can be written "
            f"({error}). Set XDG_CACHE_HOME to a writable folder."
        ) from error


def _check_writable(folder: Path) -> Path:
    tempfile.TemporaryFile(dir=folder).close()
    return folder


def _private_temporary_folder() -> Path:
    # On Windows there are no user IDs, and each user has a temporary folder of their own.
    user = os.geteuid() if hasattr(os, "geteuid") else None
    folder = Path(tempfile.gettempdir(), f"streamtse-cache-{user or 0}")
    folder.mkdir(0o700, exist_ok=True)
    # Cached kernels are code, so a folder that another user has prepared must not be used.
    found = folder.lstat()
    private = stat.S_ISDIR(found.st_mode) and found.st_uid == user and not found.st_mode & 0o077
    if user is not None and not private:
        raise PermissionError(f"{folder} is not this user's private folder")
    return folder
