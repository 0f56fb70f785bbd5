"""What the service records of each connection: its id, its end and the reason. Never its audio."""

import logging
import secrets
import time

from streamtse.serve.service import Service

logger = logging.getLogger("streamtse")
# Close codes and HTTP statuses that are the service's own doing: a failure, or no room.
FAILURES, NO_ROOM = (500, 1011), (503, 1013)


class ConnectionLog:
    """Logs and counts one stream or one file. `kind` says which."""

    def __init__(self, service: Service, kind: str) -> None:
        self.id = secrets.token_hex(6)
        self._service, self._kind, self._began = service, kind, time.monotonic()
        logger.info("%s %s opened", kind, self.id)

    def event(self, text: str) -> None:
        """Log a step of the connection, at the debug level."""
        logger.debug("%s %s %s", self._kind, self.id, text)

    def end(self, code: int, reason: str, **counts: int) -> None:
        """Record the close code or HTTP status, and why."""
        self._service.ended.labels(self._kind, code).inc()
        level = logging.WARNING if code in NO_ROOM or any(counts.values()) else logging.INFO
        # The reason is quoted, as it may hold a client's text.
        logger.log(
            logging.ERROR if code in FAILURES else level,
            "%s %s ended code=%d seconds=%.1f%s reason=%r",
            self._kind,
            self.id,
            code,
            time.monotonic() - self._began,
            "".join(f" {name}={count}" for name, count in counts.items()),
            reason,
        )
