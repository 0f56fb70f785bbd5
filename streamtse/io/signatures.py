"""Tells an encoded file from raw PCM, by its first bytes."""

import re

SIGNATURE_BYTES = 8
FILE_SIGNATURES = {
    rb"RIFF|RF64|riff\x2e\x91": "a WAV",
    rb"fLaC": "a FLAC",
    rb"OggS": "an Ogg",
    rb"ID3[\2-\4]\0": "an MP3 or AAC",
    rb"\x1a\x45\xdf\xa3": "a WebM or Matroska",
    rb"....(ftyp|styp|moov|moof)": "an MP4 or M4A",
    rb"FORM|caff|\.snd|#!AMR|NIST_1A|wvpk|FLV\x01|\x30\x26\xb2\x75": "an encoded audio",
}


def file_kind(data: object, signatures: dict[bytes, str] = FILE_SIGNATURES) -> str | None:
    """Name the encoded format that `data` starts with, as in "a WAV", if it is bytes of one."""
    if not isinstance(data, bytes | bytearray | memoryview):
        return None
    start = bytes(data[:SIGNATURE_BYTES])
    return next(
        (kind for pattern, kind in signatures.items() if re.match(pattern, start, re.DOTALL)), None
    )
