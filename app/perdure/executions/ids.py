"""Generating and validating the ids of runs, batches and threads."""

import os
import re
import time

from perdure_flow.errors import UsageError
from perdure_flow.truncation import truncate_for_message

MAX_ID_LENGTH = 200
ID_PATTERN = f"^[A-Za-z0-9][A-Za-z0-9_.@=+-]{{0,{MAX_ID_LENGTH - 1}}}$"
"""The ids that a caller may choose. The HTTP API publishes this pattern in its OpenAPI document."""
_ID = re.compile(ID_PATTERN)
_GENERATED_ID = re.compile(r"\d{6}-\d{6}-[0-9a-f]{10}")


def generate_id() -> str:
    """Return a unique id. Ids sort by creation time, so that the store's indexes grow at one end."""
    return f"{time.strftime('%y%m%d-%H%M%S', time.gmtime())}-{os.urandom(5).hex()}"


def is_generated_id(value: str) -> bool:
    return _GENERATED_ID.fullmatch(value) is not None


def is_printable_ascii(value: str) -> bool:
    """Return whether `value` can be a stored id. Derived ids, such as `BATCH:ROW`, do not match `ID_PATTERN`."""
    return value.isascii() and value.isprintable()


def validate_id(label: str, value: str | None) -> None:
    """Raise UsageError unless `value` is None or matches `ID_PATTERN`. `label` names it, as in "run id"."""
    if value is not None and not _ID.fullmatch(value):
        raise UsageError(
            f"invalid {label} {truncate_for_message(value)!r}: an id has up to {MAX_ID_LENGTH} letters, digits and"
            " _.@=+- and starts with a letter or digit"
        )
