"""The codecs that a StarTSE config can name. Each is made from that config."""

from typing import Any

from streamtse.model.codecs.envelope import EnvelopeCodec
from streamtse.model.codecs.funcodec import FunCodec
from streamtse.model.codecs.mimi.codec import MimiCodec
from streamtse.model.codecs.mimi.network import SIZES

CODECS: dict[str, Any] = {"seanet": FunCodec, "envelope": EnvelopeCodec}
CODECS |= dict.fromkeys(SIZES, MimiCodec)
