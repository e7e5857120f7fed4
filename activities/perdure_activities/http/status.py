"""Classifies HTTP error statuses, and parses the Retry-After header."""

import math
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

from perdure_flow.errors import ErrorType

_ERROR_TYPES: dict[int, ErrorType] = {401: "auth", 403: "auth", 408: "timeout", 429: "rate_limit"}
_RETRYABLE_CLIENT_ERRORS = (408, 429)
# "Not Implemented" and "HTTP Version Not Supported".
_PERMANENT_SERVER_ERRORS = (501, 505)


def is_retryable_status(status: int) -> bool:
    """Return whether a request that failed with `status` may succeed if it is sent again."""
    if status >= 500:
        return status not in _PERMANENT_SERVER_ERRORS
    return status in _RETRYABLE_CLIENT_ERRORS


def classify_status(status: int, *, default: ErrorType) -> ErrorType:
    """Return the error type for `status`, or `default` for a permanent error that has no specific type."""
    if status in _ERROR_TYPES:
        return _ERROR_TYPES[status]
    return "unavailable" if is_retryable_status(status) else default


def parse_retry_after(header: str) -> float | None:
    """Return the delay in seconds that `header` specifies as a number or an HTTP date, or None if it is invalid."""
    with suppress(ValueError):
        seconds = float(header)
        return seconds if math.isfinite(seconds) and seconds >= 0 else None
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return None
