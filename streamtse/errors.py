"""The exceptions that streamtse raises for faults a user can cure."""


class StreamTSEError(Exception):
    """Base class. The message is one line that names the cause and the cure."""


class AudioError(StreamTSEError, ValueError):
    """Audio that cannot be read, written or used."""


class VoiceError(AudioError):
    """A reference that cannot identify a speaker."""


class SettingError(StreamTSEError, ValueError):
    """An option or recipe value outside what is supported."""


class CheckpointError(StreamTSEError):
    """A missing, damaged or newer checkpoint."""


class BundleError(StreamTSEError):
    """A missing, damaged or newer bundle."""


class BackendError(StreamTSEError):
    """A device or library that is missing or has failed."""


class CapacityError(StreamTSEError):
    """One stream more than an extractor allows."""


class ParityError(StreamTSEError):
    """Exported graphs that disagree with PyTorch."""


class StreamClosedError(StreamTSEError):
    """Use of a stream after `flush` or `close`."""


class NotFiniteError(BackendError):
    """The model gave NaN or infinity."""


class ReadOnlyError(SettingError, AttributeError):
    """An assignment to an attribute that is fixed, or that does not exist."""
