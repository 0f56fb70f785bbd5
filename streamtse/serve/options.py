"""The options that a live stream and an uploaded file have in common."""

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.datastructures import QueryParams

from streamtse.errors import SettingError

MAX_QUOTED_LENGTH = 80


class StreamOptions(BaseModel):
    """The keyword arguments of `Extractor.open` that do not describe the audio's format."""

    model_config = ConfigDict(extra="forbid", strict=True)
    channel: int | None = Field(None, ge=0)
    seed: int = 0
    top_k: int | None = None
    max_attenuation_db: float | None = Field(None, ge=0)
    residual: bool = False


def parse_query(query: QueryParams) -> StreamOptions:
    """Read a URL's options. An unknown, repeated or malformed one is refused."""
    for name in query:
        if name not in StreamOptions.model_fields:
            raise SettingError(
                f"There is no option {name[:MAX_QUOTED_LENGTH]!r} for a file. "
                f"Choose from {', '.join(StreamOptions.model_fields)}."
            )
        if len(query.getlist(name)) > 1:
            raise SettingError(f"The option {name} is repeated. Give it once.")
    try:
        return StreamOptions.model_validate(dict(query), strict=False)
    except ValidationError as error:
        fault = error.errors()[0]
        raise SettingError(f"Bad {fault['loc'][0]}: {fault['msg']}.") from error
