"""Caches compiled kernels on disk, so that a damaged or read-only cache never stops a run."""

import pickle
import zlib
from contextlib import suppress
from typing import Any

import numba
from numba.core.serialize import dumps

from streamtse.cache import writable_cache
from streamtse.errors import SettingError


def enable_caching(dispatcher: Any) -> None:
    """Cache a compiled function in Numba's folder, or else in ours, or else not at all."""
    try:
        dispatcher.enable_caching()
    except RuntimeError:  # none of Numba's folders can be written
        previous = numba.config.CACHE_DIR
        try:
            numba.config.CACHE_DIR = str(writable_cache() / "numba")
            dispatcher.enable_caching()
        except (RuntimeError, SettingError):
            return
        finally:
            numba.config.CACHE_DIR = previous
    cache = dispatcher._cache  # Numba has no public hook for a damaged file
    cache._cache_file = _CheckedFiles(cache._cache_file)


class _CheckedFiles:
    """Wraps Numba's `IndexDataCacheFile`. A damaged entry is a miss, and is then written again."""

    def __init__(self, files: Any) -> None:
        self._files = files

    def load(self, key: Any) -> Any:
        """Return a cached entry, or None if it is missing or damaged."""
        try:
            packed = self._files.load(key)
            return packed and pickle.loads(zlib.decompress(packed))
        except Exception:  # unpickling damaged bytes can raise anything
            self.flush()
            return None

    def save(self, key: Any, data: Any) -> None:
        """Store an entry, ignoring any failure."""
        # Compressed for zlib's checksum, as damaged machine code would crash the process. A full
        # disk, or an index that cannot be replaced, only costs the next process a compilation.
        with suppress(Exception):
            self._files.save(key, zlib.compress(dumps(data), 1))

    def flush(self) -> None:
        """Empty the cache's index, ignoring a failure to write it."""
        with suppress(OSError):
            self._files.flush()
