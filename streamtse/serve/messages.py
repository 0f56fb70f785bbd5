"""The text messages that a WebSocket's client may send. docs/service.md describes them."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from streamtse.errors import SettingError
from streamtse.runtime.audio.types import Pcm
from streamtse.runtime.enrolment import ENROLL_SECONDS
from streamtse.serve.options import MAX_QUOTED_LENGTH, StreamOptions

# What the next message holds: an audio file, raw PCM in the stream's format, or no reference.
Reference = Literal["file", "pcm", "none"]


class Start(StreamOptions):
    """The client's first message: its token, its audio format and the stream's options."""

    token: str | None = Field(None, repr=False)
    sample_rate: int | None = None
    channels: int = 1
    pcm: Pcm = "s16le"
    reference: Reference = "file"
    enroll_seconds: float | None = ENROLL_SECONDS
    max_lag_seconds: float | None = None

    def keywords(self) -> dict[str, Any]:
        """Return the keyword arguments of `Extractor.open`."""
        given = self.model_dump(exclude={"token", "reference"}, exclude_none=True)
        return {"enroll_seconds": math.inf} | given


class _Control(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Set(_Control):
    """Changes the settings that it names. As "flush", it then ends the stream."""

    type: Literal["set", "flush"]
    bypass: bool | None = None
    residual: bool | None = None
    max_attenuation_db: float | None = Field(None, ge=0)


class ChangeVoice(_Control):
    """Replaces the voice with the next message's, or with none."""

    type: Literal["voice"]
    reference: Reference = "file"


class Enroll(_Control):
    """Enrols now, from the speech that a stream with no voice has heard."""

    type: Literal["enroll"]


Control = Set | ChangeVoice | Enroll
START = TypeAdapter(Start)
CONTROL: TypeAdapter[Control] = TypeAdapter(Annotated[Control, Field(discriminator="type")])


def parse[Message](kind: TypeAdapter[Message], message: bytes | str) -> Message:
    """Read a JSON message, or raise a `SettingError` that names its first fault."""
    if not isinstance(message, str):
        raise SettingError("Expected a JSON text message. Start with one, such as {}.")
    try:
        return kind.validate_json(message)
    except ValidationError as error:
        fault = error.errors()[0]
        if fault["type"].startswith("union_tag"):  # pydantic's own text quotes the whole value
            raise SettingError("Bad type. Choose set, voice, enroll or flush.") from error
        name = str(fault["loc"][-1])[:MAX_QUOTED_LENGTH] if fault["loc"] else "message"
        raise SettingError(
            f"Bad {name}: {fault['msg']}. See the protocol's description."
        ) from error
