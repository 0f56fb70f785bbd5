"""Running a function in a fresh process, for its memory or in case it crashes."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from streamtse.errors import BackendError

# How long a worker that has been told to stop may take to remove its scratch files.
GRACE_SECONDS = 5


def isolated[Result](job: str, function: Callable[..., Result], *arguments: Any) -> Result:
    """Return `function(*arguments)` from a worker process, which never outlives this one."""
    context = multiprocessing.get_context("spawn")
    results, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(sender, function, arguments))
    with results:
        with sender:  # Once only the worker holds this end, its death ends the wait.
            worker.start()
        try:
            result, error = results.recv()
        except EOFError as cause:
            raise BackendError(
                f"The process for {job} died. Check for free memory, and try other versions of "
                "the libraries that it uses."
            ) from cause
        except BaseException:
            worker.terminate()
            raise
        finally:
            worker.join(GRACE_SECONDS)
            worker.kill()
            worker.join()
    if error:
        raise error
    return result


def _work(results: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    # The terminal signals the parent too, which then stops this process with SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, _exit_once)
    threading.Thread(target=_follow_parent, daemon=True).start()
    try:
        results.send((function(*arguments), None))
    except Exception as error:
        error.add_note(f"In the worker process:\n{traceback.format_exc()}")
        results.send((None, error))


def _exit_once(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # A second signal would interrupt the cleaning up.
    sys.exit(128 + number)


def _follow_parent() -> None:
    """Stop this process when its parent has gone, even if the parent was killed outright."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os._exit(1)
