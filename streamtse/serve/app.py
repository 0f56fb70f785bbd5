"""The ASGI application, and its server."""

import socket
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket

from streamtse.runtime.extractor import Extractor
from streamtse.runtime.voice import MIN_SECONDS
from streamtse.serve.connection_log import ConnectionLog
from streamtse.serve.failures import describe
from streamtse.serve.live import Session
from streamtse.serve.service import NO_TOKEN, Service
from streamtse.serve.settings import Settings
from streamtse.serve.upload import extract_upload
from streamtse.serve.watchdog import Watchdog
from streamtse.starter import DEMO_RECORDINGS

PAGE = Path(__file__).parent / "page"
PAGE_POLICY = "default-src 'self'; media-src blob:; img-src data:; frame-ancestors 'none'"
# These are explicit because Windows may map .js to text/plain, which browsers refuse to run.
MEDIA_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".ogg": "audio/ogg",
}
STATED_LIMITS = (
    "max_reference_seconds",
    "max_file_seconds",
    "max_upload_bytes",
    "max_message_bytes",
)
CLIENT_GONE = 499
Endpoint = Callable[[Service, Request], Awaitable[Response]]


def create_app(extractor: Extractor, settings: Settings | None = None) -> Starlette:
    """Build the ASGI application, which any ASGI server can run.

    At shutdown, await `app.state.service.drain()` before the server closes its sockets.
    """
    service = Service(extractor, settings or Settings())

    def route(path: str, endpoint: Endpoint, method: str = "GET", public: bool = False) -> Route:
        async def guarded(request: Request) -> Response:
            log, reason = ConnectionLog(service, "file") if method == "POST" else None, "Extracted."
            try:
                if refusal := service.settings.refusal(request):
                    raise HTTPException(403, refusal)
                if not (public or service.settings.accepts(request)):
                    raise HTTPException(401, NO_TOKEN, {"WWW-Authenticate": "Bearer"})
                response = await endpoint(service, request)
            except HTTPException as error:
                reason = error.detail
                response = JSONResponse({"error": reason}, error.status_code, error.headers)
            except ClientDisconnect:
                reason, response = "The client left.", Response(status_code=CLIENT_GONE)
            except Exception as error:
                status, _, reason = describe(error)
                response = JSONResponse({"error": reason}, status)
            if log:
                log.end(response.status_code, reason)
                response.headers["X-Request-Id"] = log.id
            return response

        return Route(path, guarded, methods=[method])

    async def stream(websocket: WebSocket) -> None:
        await Session(service, websocket).run()

    files = {"/": PAGE / "page.html"}
    files |= {f"/{path.name}": path for path in (*PAGE.glob("*.js"), *PAGE.glob("*.css"))}
    files |= {f"/demo/{path.name}": path for path in DEMO_RECORDINGS.glob("*.ogg")}
    routes = [
        *(route(url, partial(_static, path), public=True) for url, path in files.items()),
        route("/v1/info", _info, public=True),
        route("/health", _health, public=True),
        route("/metrics", _metrics),
        route("/v1/extract", extract_upload, "POST"),
        WebSocketRoute("/v1/stream", stream),
    ]
    cors = Middleware(CORSMiddleware, service.settings.origins, ["POST"], ["Authorization"])
    app = Starlette(routes=routes, middleware=[cors])
    app.state.service = service
    return app


async def _static(path: Path, service: Service, request: Request) -> Response:
    # Without no-cache, a browser could mix the scripts of two releases.
    headers = {"Content-Security-Policy": PAGE_POLICY, "Cache-Control": "no-cache"}
    return FileResponse(path, headers=headers, media_type=MEDIA_TYPES[path.suffix])


async def _info(service: Service, request: Request) -> Response:
    limits = {name: getattr(service.settings, name) for name in STATED_LIMITS}
    facts = {"needs_token": bool(service.settings.token), "chunk_ms": service.extractor.chunk_ms}
    return JSONResponse(facts | limits | {"min_reference_seconds": MIN_SECONDS})


async def _health(service: Service, request: Request) -> Response:
    draining = service.draining.is_set()
    facts = {
        "status": "draining" if draining else "ok",
        "needs_token": bool(service.settings.token),
    }
    return JSONResponse(facts, 503 if draining else 200)


async def _metrics(service: Service, request: Request) -> Response:
    return Response(generate_latest(service.registry), media_type=CONTENT_TYPE_LATEST)


class Server(uvicorn.Server):
    """A uvicorn server that closes stalled connections, and flushes open streams at shutdown."""

    def __init__(self, extractor: Extractor, settings: Settings) -> None:
        app = create_app(extractor, settings)
        self._service: Service = app.state.service
        self._watchdog = Watchdog(settings)
        # There is no limit_concurrency, as it would let silent connections fail /health. The app
        # limits streams, files and handshakes, and the watchdog limits the rest.
        config = uvicorn.Config(
            app,
            ws="websockets-sansio",
            ws_max_size=settings.max_message_bytes,
            ws_per_message_deflate=False,
            lifespan="off",
            log_level="warning",
            proxy_headers=False,
            # A fast client's pong can queue behind its audio. idle_seconds covers silent clients.
            ws_ping_timeout=None,
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)

    async def on_tick(self, counter: int) -> bool:
        """Check for stalled connections. uvicorn calls this several times a second."""
        self._watchdog.sweep(self.server_state.connections)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Let open streams finish, and then shut down."""
        # uvicorn closes WebSockets at once, which would lose their last audio.
        await self._service.drain()
        await super().shutdown(sockets)
