"""Turns an exception into what the client is told: whose fault it was, and whether to retry."""

import logging
from typing import NamedTuple

from streamtse.errors import AudioError, CapacityError, SettingError, StreamTSEError

REFUSED, FAILED, BUSY = 1008, 1011, 1013
logger = logging.getLogger("streamtse")


class Failure(NamedTuple):
    """The codes and the message that report an error to a client."""

    status: int  # for HTTP
    close_code: int  # for a WebSocket
    message: str


def describe(error: Exception) -> Failure:
    """Choose the codes and message for an error, and log it if it was unexpected.

    Only bad audio and bad options count as the client's fault.
    """
    if isinstance(error, CapacityError):
        return Failure(503, BUSY, str(error))
    if isinstance(error, AudioError | SettingError):
        return Failure(400, REFUSED, str(error))
    if isinstance(error, StreamTSEError):
        return Failure(500, FAILED, str(error))
    logger.error("A request failed.", exc_info=error)
    return Failure(500, FAILED, "The service failed. Its log gives the cause.")
