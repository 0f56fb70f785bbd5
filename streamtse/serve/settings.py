"""The service's access rules and limits."""

import hmac
import ipaddress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection

from streamtse.errors import SettingError

TOKEN_VARIABLE, MIN_TOKEN_LENGTH = "STREAMTSE_TOKEN", 16
DEFAULT_MAX_STREAMS = 64
# Connections beyond the streams and files: health checks, and those still to be admitted.
SPARE_CONNECTIONS = 256


def is_loopback(host: str | None) -> bool:
    """Return whether a host is `localhost` or a loopback address."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Settings:
    """The service's token, allowed origins, time limits and size limits."""

    token: str | None = field(default=None, repr=False)
    origins: tuple[str, ...] = ()  # other sites whose pages may use the service
    idle_seconds: float = 60  # without a message, or without room to send one
    handshake_seconds: float = 10
    drain_seconds: float = 10
    max_message_bytes: int = 4_000_000
    max_reference_seconds: float = 300
    max_upload_bytes: int = 100_000_000
    max_upload_seconds: float = 600  # to send it, and again to read the reply
    max_file_seconds: float = 1_800
    max_file_samples: int = 1_800 * 48_000  # bounds the reply, which is held in memory
    max_files: int = 4  # in progress at once

    def __post_init__(self) -> None:
        if self.token is not None and len(self.token) < MIN_TOKEN_LENGTH:
            raise SettingError(
                f"The token is under {MIN_TOKEN_LENGTH} characters. Make one with "
                "`openssl rand -hex 16`."
            )

    @property
    def greeting_seconds(self) -> float:
        """The time allowed for a request's headers, or for each of a stream's first messages."""
        return min(self.handshake_seconds, self.idle_seconds)

    def refusal(self, connection: HTTPConnection) -> str | None:
        """Return why the caller's host or origin is refused, or None if both are allowed."""
        host, origin = connection.headers.get("host", ""), connection.headers.get("origin")
        try:
            hostname, origin_host = urlsplit(f"//{host}").hostname, urlsplit(origin or "").netloc
        except ValueError:
            return "The Host or Origin header is malformed."
        # Check the Host name too, as any site can point its own name here (DNS rebinding).
        local = is_loopback(hostname) and is_loopback(connection.client and connection.client.host)
        if self.token is None and not local:
            return "With no token, only this machine is served. Start the service with a token."
        if origin is not None and origin_host != host and origin not in self.origins:
            return "Pages from other origins are refused. Name this one with --allow-origin."
        return None

    def accepts(self, connection: HTTPConnection, token: str | None = None) -> bool:
        """Return whether the caller has the right token, in `token` or a bearer header."""
        scheme, _, bearer = connection.headers.get("authorization", "").partition(" ")
        given = token or (bearer if scheme.lower() == "bearer" else "")
        return self.token is None or hmac.compare_digest(given.encode(), self.token.encode())
