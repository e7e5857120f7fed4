"""Truncation of the values that error messages quote."""

MAX_VALUE_LENGTH = 100
"""For a name, a template or another value from the user."""
MAX_IDENTIFIER_LENGTH = 200
"""For an id or a node path. Every valid id fits."""
MAX_DETAIL_LENGTH = 500
"""For a file path, or the message of another error."""

_ELLIPSIS = "..."


def truncate_for_message(value: object, max_length: int = MAX_VALUE_LENGTH) -> str:
    """Return `str(value)` in at most `max_length` characters. A truncated text ends with "..."."""
    text = str(value)
    if len(text) <= max_length:
        return text
    return text[: max_length - len(_ELLIPSIS)] + _ELLIPSIS
