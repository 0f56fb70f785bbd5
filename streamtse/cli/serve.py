"""The `streamtse serve` command."""

import logging
import os
import socket
from pathlib import Path

import click

from streamtse.cli.command import (
    Command,
    bundle_option,
    chunk_option,
    device_option,
    threads_option,
)
from streamtse.errors import SettingError


@click.command(cls=Command)
@bundle_option
@chunk_option
@click.option(
    "--host",
    default="127.0.0.1",
    help="The address to listen on. Any but loopback needs $STREAMTSE_TOKEN.",
)
@click.option("--port", type=click.IntRange(0, 65_535), default=8765, show_default=True)
@click.option(
    "--max-streams", type=int, help="The most streams at once.  [default: the bundle's, or 64]"
)
@click.option("--allow-origin", multiple=True, help="A site whose pages may call the service.")
@click.option(
    "--idle-seconds",
    type=click.FloatRange(0, min_open=True),
    default=60,
    show_default=True,
    help="A client that neither sends nor reads for this long is closed.",
)
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    show_default=True,
    help="info logs each connection's id, end and reason. No level logs audio or the token.",
)
@device_option
@threads_option
def serve(
    bundle: Path | None,
    chunk: int | None,
    host: str,
    port: int,
    max_streams: int | None,
    allow_origin: tuple[str, ...],
    idle_seconds: float,
    log_level: str,
    device: str,
    threads: int | None,
) -> None:
    """Serve live PCM over a WebSocket, files over HTTP, and a page to try them."""
    from streamtse.cli.default_bundle import starter_or
    from streamtse.runtime.extractor import Extractor
    from streamtse.serve.app import Server
    from streamtse.serve.settings import DEFAULT_MAX_STREAMS, TOKEN_VARIABLE, Settings, is_loopback

    origins = tuple(origin.lower().rstrip("/") for origin in allow_origin)
    settings = Settings(os.environ.get(TOKEN_VARIABLE) or None, origins, idle_seconds)
    if not (settings.token or is_loopback(host)):
        raise SettingError(
            f"Other machines could reach {host!r}. Set {TOKEN_VARIABLE} to a secret."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise SettingError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --host or --port."
        ) from error
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        backend = starter_or(bundle, device, threads, chunk, DEFAULT_MAX_STREAMS)
        default = backend.manifest.max_streams or DEFAULT_MAX_STREAMS
        extractor = Extractor.from_backend(backend, default if max_streams is None else max_streams)
        address = f"[{host}]" if ":" in host else host
        click.echo(
            f"{backend.manifest.model}, {backend.description}; {extractor.max_streams} streams."
        )
        click.echo(f"Serving on http://{address}:{listener.getsockname()[1]}")
        # Only our own logger gets the level. The libraries' debug logs quote each message's bytes.
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        logging.getLogger("streamtse").setLevel(log_level.upper())
        Server(extractor, settings).run([listener])
