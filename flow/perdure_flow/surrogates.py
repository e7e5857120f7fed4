"""Replacement of lone UTF-16 surrogates, which JSON escapes can produce and UTF-8 cannot encode."""

import re
from collections.abc import Mapping
from typing import Any, overload

from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python

_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]|\xed[\xa0-\xbf]")
# Escaped backslashes and complete pairs are matched too, so that the scan never starts inside one.
_ESCAPE = re.compile(
    rb"\\\\|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
    rb"|(?P<escaped>\\u[dD][89a-fA-F][0-9a-fA-F]{2})|(?P<raw>(?:\xed[\xa0-\xbf][\x80-\xbf])+)"
)


def replace_lone_surrogates(json_text: bytes) -> bytes:
    """Replace each lone surrogate in UTF-8 JSON text, escaped or not, with U+FFFD."""

    def replace_match(match: re.Match[bytes]) -> bytes:
        if match["raw"]:
            return replace_surrogates(match["raw"].decode("utf-8", "surrogatepass")).encode()
        return rb"\ufffd" if match["escaped"] else match[0]

    return _ESCAPE.sub(replace_match, json_text) if _SURROGATE.search(json_text) else json_text


@overload
def replace_surrogates(value: str) -> str: ...
@overload
def replace_surrogates(value: object) -> Any: ...
def replace_surrogates(value: Any) -> Any:
    """Copy `value` as JSON data, joining surrogate pairs and replacing each lone surrogate with U+FFFD."""
    if isinstance(value, str):
        return value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    if isinstance(value, Mapping):
        return {replace_surrogates(key): replace_surrogates(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replace_surrogates(item) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    return replace_surrogates(to_jsonable_python(value))


def serialize_json(value: Any) -> bytes:
    """Serialize `value` with lone surrogates replaced. Raises ValueError if it is not JSON data."""
    try:
        return to_json(value)
    except PydanticSerializationError as error:
        try:
            return to_json(replace_surrogates(value))
        except RecursionError:
            raise error from None
