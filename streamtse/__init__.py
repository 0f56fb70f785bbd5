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
