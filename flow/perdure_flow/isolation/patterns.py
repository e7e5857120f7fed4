"""Bounded searches with the regular expressions of branch cases and test matchers."""

import math
import re
from contextlib import suppress

lazy import regex

from perdure_flow.errors import StepError
from perdure_flow.isolation.computation import record_cost, run_isolated
from perdure_flow.truncation import truncate_for_message

MAX_SEARCH_SECONDS = 2
_MAX_INLINE_PATTERN_LENGTH = 500
_MAX_INLINE_REPEAT_COUNT = 10_000
_MAX_INLINE_TEXT_LENGTH = 100_000
_INLINE_TIMEOUT_SECONDS = 0.02
_SEARCH_COST = 400_000


def validate_pattern(pattern: str) -> str | None:
    """Return an error message if `pattern` cannot be used, and otherwise None."""
    try:
        search_pattern(pattern, "")
    except StepError as error:
        return error.message
    return None


def search_pattern(pattern: str, text: str) -> bool:
    """Return whether `text` contains a match for `pattern`.

    Raises StepError, of type `invalid_input` if `pattern` is invalid and `limit` if the search is too slow.
    """
    if len(text) <= _MAX_INLINE_TEXT_LENGTH and _can_compile_inline(pattern):
        record_cost(_SEARCH_COST)
        with suppress(TimeoutError):
            return _search(pattern, text, _INLINE_TIMEOUT_SECONDS)
    subject = f"the pattern {truncate_for_message(pattern)!r}"
    return run_isolated(_search, pattern, text, None, key=pattern, subject=subject, cpu_seconds=MAX_SEARCH_SECONDS)


def _can_compile_inline(pattern: str) -> bool:
    """Return whether `pattern` compiles quickly.

    The compiler expands counted repetitions, and the search's timeout does not cover compilation.
    """
    if len(pattern) > _MAX_INLINE_PATTERN_LENGTH or re.search(r"\(\?[\w-]*x", pattern):
        return False
    return math.prod(int(count) + 1 for count in re.findall(r"\{\s*([0-9]+)", pattern)) <= _MAX_INLINE_REPEAT_COUNT


def _search(pattern: str, text: str, timeout_seconds: float | None) -> bool:
    try:
        return regex.search(pattern, text, timeout=timeout_seconds) is not None
    except (regex.error, RecursionError, ValueError, OverflowError) as error:
        raise StepError("invalid_input", f"not a valid regular expression: {error}") from None
