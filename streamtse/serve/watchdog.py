"""Closes the stalled connections that the application cannot see.

uvicorn sets no time limit on a connection until it has answered a request there, and it waits for
ever to write a reply that the client does not read.
"""

import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from streamtse.serve.settings import SPARE_CONNECTIONS, Settings

# Even when there are too many connections, a new one has this long to send its request.
GRACE_SECONDS = 0.5


class _Stall(NamedTuple):
    progress: tuple[Any, int]  # the connection's last request, and its unsent bytes
    since: float


class Watchdog:
    """Aborts connections that send no request, or that stop reading their reply."""

    def __init__(self, settings: Settings) -> None:
        self._request_seconds = settings.greeting_seconds
        # This exceeds the application's limit, so that it can first send a WebSocket the reason.
        self._write_seconds = settings.idle_seconds + settings.greeting_seconds
        self._stalls: dict[Any, _Stall] = {}

    def sweep(self, connections: Iterable[Any]) -> None:
        """Abort those of uvicorn's connections that have stalled. Call it often."""
        now, previous, self._stalls = time.monotonic(), self._stalls, {}
        silent: list[Any] = []
        for connection in list(connections):
            unsent = connection.transport.get_write_buffer_size()
            if not (unsent or _awaits_request(connection)):
                continue
            progress = getattr(connection, "cycle", None), unsent
            stall = previous.get(connection)
            if stall is None or stall.progress != progress:
                stall = _Stall(progress, now)
            self._stalls[connection] = stall
            if now - stall.since > (self._write_seconds if unsent else self._request_seconds):
                connection.transport.abort()  # `close` would wait for the unsent bytes
            elif not unsent and now - stall.since > GRACE_SECONDS:
                silent.append(connection)
        # The oldest go first, before they use up the process's file descriptors.
        silent.sort(key=lambda connection: self._stalls[connection].since)
        for connection in silent[:-SPARE_CONNECTIONS]:
            connection.transport.abort()


def _awaits_request(connection: Any) -> bool:
    """Whether this is an HTTP connection with no request in progress. A WebSocket has no cycle."""
    return hasattr(connection, "cycle") and (
        connection.cycle is None or connection.cycle.response_complete
    )
