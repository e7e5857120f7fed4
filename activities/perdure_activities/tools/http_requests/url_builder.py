"""URL construction that confines each template value to the URL component in which the flow's author wrote it."""

import re
from collections import deque
from collections.abc import Sequence
from urllib.parse import quote

from perdure_flow.errors import StepError
from perdure_flow.truncation import truncate_for_message

# Replaces each value while the literal text is split into components. No URL may contain it.
_PLACEHOLDER = "\0"
_URL = re.compile(r"(?P<scheme>https?://)(?P<authority>[^/?#]*)(?P<path>[^?#]*)(?P<suffix>.*)", re.I | re.S)


def build_url(segments: Sequence[tuple[str, bool]]) -> str:
    """Join a template's `(text, is_value)` segments into a URL.

    A leading value is a complete URL or a base URL. Every other value is percent-encoded, or validated if it is part
    of the host. Raise `StepError` if a value could change another component.
    """
    base_url, segments = _split_base_url(segments)
    if _PLACEHOLDER in base_url or any(_PLACEHOLDER in text for text, is_value in segments if not is_value):
        raise StepError("invalid_input", "the URL contains a NUL byte")
    template = "".join(_PLACEHOLDER if is_value else text for text, is_value in segments).strip()
    if base_url and template:
        if "?" in base_url or "#" in base_url:
            raise StepError("invalid_input", "a base URL that is followed by more text cannot contain '?' or '#'")
        if template.startswith("/"):
            base_url = base_url.rstrip("/")
    template = base_url + template
    components = _URL.fullmatch(template)
    if not components:
        message = f"the URL must begin with http:// or https://: {truncate_for_message(template)!r}"
        raise StepError("invalid_input", message)
    values = deque(text for text, is_value in segments if is_value)
    authority = re.sub(
        _PLACEHOLDER, lambda match: _validate_host_value(match, values.popleft()), components["authority"]
    )
    path = "/".join(_build_path_segment(path_segment, values) for path_segment in components["path"].split("/"))
    return components["scheme"] + authority + path + _substitute_values(components["suffix"], values)


def _split_base_url(segments: Sequence[tuple[str, bool]]) -> tuple[str, list[tuple[str, bool]]]:
    """Return the leading value, or "" if the template starts with literal text, and the remaining segments."""
    remaining = [(text, is_value) for text, is_value in segments if is_value or text]
    match remaining:
        case [(text, False), *following] if text.isspace():
            remaining = following
    match remaining:
        case [(text, True), *following]:
            return text.strip(), following
    return "", remaining


def _validate_host_value(placeholder: re.Match[str], value: str) -> str:
    """Return `value` if it is valid at the position of `placeholder` in the URL's authority."""
    prefix = placeholder.string[: placeholder.start()]
    suffix = placeholder.string[placeholder.end() :]
    if prefix.endswith(":") and not suffix:
        pattern = r"[0-9]+"
        description = "a port number"
    elif not prefix and (not suffix or suffix.startswith(":")):
        pattern = r"[A-Za-z0-9._-]+(:[0-9]+)?"
        description = "a host name"
    elif "." in suffix:
        pattern = r"[A-Za-z0-9_-]+"
        description = "one label of a host name"
    else:
        raise StepError("invalid_input", "a value directly after the URL's host could change the host; insert a '/'")
    if not re.fullmatch(pattern, value):
        message = f"invalid value {truncate_for_message(value)!r} in the URL: expected {description}"
        raise StepError("invalid_input", message)
    return value


def _build_path_segment(template: str, values: deque[str]) -> str:
    path_segment = _substitute_values(template, values)
    # Encoding does not help here: servers read %2E%2E as "..", and an empty id addresses the entire collection.
    if _PLACEHOLDER in template and path_segment in ("", ".", ".."):
        raise StepError("invalid_input", f"{path_segment!r} cannot be a segment of the URL: it would change the path")
    return path_segment


def _substitute_values(template: str, values: deque[str]) -> str:
    """Replace each placeholder in `template` with the next of `values`, percent-encoded."""
    return re.sub(_PLACEHOLDER, lambda _: quote(values.popleft(), safe="", errors="replace"), template)
