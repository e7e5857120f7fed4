"""Parses an age such as `30d`, as the command line and the HTTP API accept it."""

import re
from datetime import timedelta

from perdure_flow.errors import UsageError
from perdure_flow.truncation import truncate_for_message

# There is no unit `m`, because it could mean minutes or months.
_AGE_UNITS = {"s": "seconds", "min": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_AGE_PATTERN = rf"(?P<amount>\d{{1,7}}(?:\.\d+)?) ?(?P<unit>{'|'.join(_AGE_UNITS)})"


def parse_age(parameter_name: str, text: str) -> timedelta:
    """Return the duration in `text`. Raise UsageError, which names `parameter_name`, if it is not an age."""
    match = re.fullmatch(_AGE_PATTERN, text.strip(), re.ASCII)
    if match is None:
        expected = f"a number and one of {', '.join(_AGE_UNITS)}, such as 30d"
        raise UsageError(f"{parameter_name} takes {expected}; not {truncate_for_message(text)!r}")
    return timedelta(**{_AGE_UNITS[match["unit"]]: float(match["amount"])})
