"""Decoding of an HTTP response body as text, as JSON data or as a file."""

import codecs
import json
import math
import mimetypes
import re
from collections.abc import Mapping
from email.message import Message
from typing import Any
from urllib.parse import unquote

lazy from w3lib.encoding import html_to_unicode

from perdure_activities.http.media_types import UNKNOWN_MEDIA_TYPE, detect_media_type
from perdure_activities.tools.http_requests.request_body import is_json_type, is_markup_type, parse_content_type
from perdure_flow.surrogates import replace_surrogates

_TEXT_TYPE = re.compile(r"text/.*|.*[/+-](yaml|toml|javascript|ecmascript|urlencoded|sql|graphql|csv)")
_BINARY_TYPE = re.compile(r"(image|audio|video|font)/.*|application/pdf")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_SNIFFED_BYTES = 1024
_MAX_NAME_LENGTH = 200
# The store rejects a value that is nested much deeper.
_MAX_JSON_DEPTH = 128


def get_media_type(headers: Mapping[str, str]) -> str:
    return parse_content_type(headers.get("content-type", "")).get_content_type()


def is_text_type(media_type: str) -> bool:
    return is_json_type(media_type) or is_markup_type(media_type) or _TEXT_TYPE.fullmatch(media_type) is not None


def decode_text(content: bytes, headers: Mapping[str, str]) -> str | None:
    """Decode `content` as a browser does, or return None if it is not text."""
    content_type = headers.get("content-type", "")
    media_type = get_media_type(headers)
    if not _is_text(content, content_type, media_type):
        return None
    if is_json_type(media_type) or (not is_markup_type(media_type) and _is_utf8(content)):
        # A <meta> tag that is quoted in such a body does not declare its encoding. A charset in the header
        # still takes precedence.
        content_type += "; charset=utf-8"
    return html_to_unicode(content_type, content)[1]


def parse_json(text: str) -> Any:
    """Return the data in `text`, or None if it is not JSON or is too deep to store. NaN and infinities become None."""
    try:
        data = json.loads(text, parse_constant=lambda _: None, parse_float=_parse_finite_float)
    except ValueError, RecursionError:
        return None
    if _exceeds_depth(data):
        return None
    return replace_surrogates(data) if _SURROGATE_ESCAPE.search(text) else data


def identify_file(content: bytes, headers: Mapping[str, str], url_path: str) -> tuple[str, str]:
    """Return the name and the media type of the file that a response contains. `url_path` is percent-encoded."""
    disposition = Message()
    disposition["Content-Disposition"] = headers.get("content-disposition", "")
    name = disposition.get_filename() or unquote(url_path.rpartition("/")[2])
    # The server chooses the name, so it must not be able to specify a directory.
    name = re.sub(r"(?s).*[/\\]|[\x00-\x1f\x7f]", "", name)[-_MAX_NAME_LENGTH:].strip(". ") or "file"
    declared_type = get_media_type(headers)
    if declared_type in ("", UNKNOWN_MEDIA_TYPE) or is_text_type(declared_type):
        media_type = detect_media_type(content, UNKNOWN_MEDIA_TYPE)
        if media_type in (UNKNOWN_MEDIA_TYPE, "text/plain"):
            media_type = mimetypes.guess_type(name)[0] or media_type
    else:
        media_type = detect_media_type(content, declared_type)
    if "." not in name:
        name += mimetypes.guess_extension(media_type) or ""
    return name, media_type


def _is_text(content: bytes, content_type: str, media_type: str) -> bool:
    if not content:
        return True
    if media_type and not is_text_type(media_type):
        # File servers label text with arbitrary media types, such as application/octet-stream.
        return not _BINARY_TYPE.fullmatch(media_type) and detect_media_type(content, UNKNOWN_MEDIA_TYPE) == "text/plain"
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or "utf-16" in content_type.lower():
        return True
    # Servers also label binary content as text, or not at all.
    if detect_media_type(content[:_SNIFFED_BYTES], UNKNOWN_MEDIA_TYPE) == "application/pdf":
        return False
    return b"\0" not in content[:_SNIFFED_BYTES] or (bool(media_type) and _is_utf8(content))


def _exceeds_depth(data: Any) -> bool:
    containers: list[Any] = [[data]]
    for _ in range(_MAX_JSON_DEPTH + 1):
        containers = [
            item
            for container in containers
            for item in (container.values() if isinstance(container, dict) else container)
            if isinstance(item, dict | list)
        ]
        if not containers:
            return False
    return True


def _is_utf8(content: bytes) -> bool:
    try:
        content.decode()
    except UnicodeDecodeError:
        return False
    return True


def _parse_finite_float(text: str) -> float | None:
    number = float(text)
    return number if math.isfinite(number) else None
