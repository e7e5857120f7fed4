"""Detects a file's media type. Providers reject a file with the wrong type, such as a JPEG that is named `.png`.

General detection libraries match shorter signatures, so they report a CSV file that starts with `ID3,` as audio.
"""

import mimetypes
import re

UNKNOWN_MEDIA_TYPE = "application/octet-stream"
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "image/heic": rb"....ftyphei[cx]",
    "application/pdf": rb"%PDF-",
    "audio/wav": rb"RIFF....WAVE",
    "audio/mpeg": rb"ID3[\x02-\x04]|\xff[\xfb\xf3\xf2]",
    "audio/flac": rb"fLaC[\x00\x80]",
    "audio/mp4": rb"....ftypM4A",
}
# These formats can contain audio or video, so a declared type takes precedence over them.
_CONTAINER_SIGNATURES = {"video/mp4": rb"....ftyp", "video/webm": rb"\x1aE\xdf\xa3", "audio/ogg": rb"OggS\x00"}
# Source code has no registered type, or a wrong one, as for `.ts`. Windows reports a CSV file as an Excel workbook.
_UNRELIABLE_TYPE_PREFIXES = (UNKNOWN_MEDIA_TYPE, "video/mp2t", "application/vnd.ms-excel", "application/x-")


def guess_media_type(name: str) -> str:
    """Return the media type that the extension of the file `name` implies."""
    if name.lower().endswith(".webp"):
        return "image/webp"
    return mimetypes.guess_type(name)[0] or UNKNOWN_MEDIA_TYPE


def detect_media_type(data: bytes, declared_type: str) -> str:
    """Return the media type that the content `data` shows, or else `declared_type`."""
    signatures = _SIGNATURES | _CONTAINER_SIGNATURES if declared_type == UNKNOWN_MEDIA_TYPE else _SIGNATURES
    for media_type, signature in signatures.items():
        if re.match(signature, data, re.S):
            return media_type
    if declared_type.startswith(_UNRELIABLE_TYPE_PREFIXES) and _is_text(data):
        return "text/plain"
    return declared_type


def _is_text(data: bytes) -> bool:
    try:
        return b"\0" not in data and bool(data.decode())
    except UnicodeDecodeError:
        return False
