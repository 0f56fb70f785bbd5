"""The service as a Ray Serve deployment: `serve run streamtse.serve.ray_app:build bundle=PATH`."""

import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict
from ray import serve

from streamtse.errors import SettingError
from streamtse.runtime.extractor import Extractor
from streamtse.runtime.manifest import read_manifest
from streamtse.serve.app import create_app
from streamtse.serve.settings import (
    DEFAULT_MAX_STREAMS,
    SPARE_CONNECTIONS,
    TOKEN_VARIABLE,
    Settings,
)


class Arguments(BaseModel):
    """The `key=value` arguments that `serve run` passes to `build`."""

    model_config = ConfigDict(extra="forbid")
    bundle: Path  # the same path on every node
    replicas: int = 1
    threads: int = 2
    max_streams: int | None = None  # of each replica
    origins: tuple[str, ...] = ()


def build(arguments: Arguments) -> serve.Application:
    """Build the Ray Serve application. Each replica takes one GPU if the bundle needs one."""
    token, bundle = os.environ.get(TOKEN_VARIABLE), arguments.bundle.resolve()
    if not token:
        raise SettingError(f"Ray's proxy may face any network. Set {TOKEN_VARIABLE} to a secret.")
    settings, manifest = Settings(token, arguments.origins), read_manifest(bundle)
    streams = arguments.max_streams or manifest.max_streams or DEFAULT_MAX_STREAMS

    @serve.deployment(
        name="streamtse",
        num_replicas=arguments.replicas,
        # A stream is one request. Past the limit, it should be refused and not left in a queue.
        max_ongoing_requests=streams + SPARE_CONNECTIONS,
        ray_actor_options={"num_cpus": arguments.threads, "num_gpus": int(bool(manifest.gpu))},
        logging_config={"enable_access_log": False},
    )
    @serve.ingress()
    class Replica:
        def __init__(self) -> None:
            self._extractor = Extractor(bundle, "auto", arguments.threads, streams)

        def __serve_build_asgi_app__(self) -> Any:
            return create_app(self._extractor, settings)

    return Replica.bind()  # type: ignore[attr-defined]
