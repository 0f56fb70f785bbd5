"""Streaming target speaker extraction."""

from streamtse.errors import (
    AudioError,
    BackendError,
    BundleError,
    CapacityError,
    CheckpointError,
    ParityError,
    SettingError,
    StreamClosedError,
    StreamTSEError,
    VoiceError,
)
from streamtse.runtime.extractor import Extractor
from streamtse.runtime.stream import Stream
from streamtse.runtime.voice import Voice
from streamtse.telemetry import disable_telemetry

# No import above loads a library that reports usage: they are all imported when first needed.
disable_telemetry()

__version__ = "0.1.0"
__all__ = [
    "AudioError",
    "BackendError",
    "BundleError",
    "CapacityError",
    "CheckpointError",
    "Extractor",
    "ParityError",
    "SettingError",
    "Stream",
    "StreamClosedError",
    "StreamTSEError",
    "Voice",
    "VoiceError",
]
