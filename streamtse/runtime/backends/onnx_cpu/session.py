"""ONNX Runtime sessions, with errors of our own and a safe way through a fork."""

import ctypes
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime as ort

from streamtse.errors import BackendError
from streamtse.runtime.forking import repair_after_fork


def open_session(
    folder: Path, graph: str, options: ort.SessionOptions, provider: Any
) -> ort.InferenceSession:
    """Load a bundle's graph on one provider, with no fall-back to another."""
    options.log_severity_level = 4  # failures arrive as exceptions
    try:
        return ort.InferenceSession(
            folder / f"{graph}.onnx", options, [provider], enable_fallback=False
        )
    except Exception as error:  # its exceptions have no base class of their own
        raise BackendError(
            f"ONNX Runtime {ort.__version__} cannot load {graph}.onnx "
            f"({' '.join(str(error).split())}). Check its installation, or rerun `export-engines`."
        ) from error


def run_session(method: Callable[..., Any], *arguments: Any) -> Any:
    """Call one of a session's run methods, and raise any failure as a `BackendError`."""
    try:
        return method(*arguments)
    except Exception as error:
        raise BackendError(
            f"ONNX Runtime failed ({' '.join(str(error).split())}). Check for free memory, and "
            "check the bundle with `streamtse verify`."
        ) from error


class Session:
    """Holds a CPU session. One that has a thread pool is opened again in a forked child."""

    def __init__(self, session: ort.InferenceSession, reopen: Callable[[], Any]) -> None:
        self._session, self._reopen, self._lock = session, reopen, threading.Lock()
        if session.get_session_options().intra_op_num_threads > 1:
            repair_after_fork(self)

    def get(self) -> ort.InferenceSession:
        """Return the session that this process may use."""
        if self._session is None:
            with self._lock:
                self._session = self._session or self._reopen()
        return self._session

    def _after_fork(self) -> None:
        if self._session is not None:
            # Its destructor would wait for threads that the child lacks. A reference that is
            # never released keeps that from running, even when the interpreter exits.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
        self._session, self._lock = None, threading.Lock()
