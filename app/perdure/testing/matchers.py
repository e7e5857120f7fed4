"""Comparison of expected and actual values, with the matchers `$contains`, `$matches` and `$not`."""

import json
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from perdure.prompts.texts import format_diff
from perdure.testing.cases import as_list
from perdure_flow.definition.base import KeyPath
from perdure_flow.errors import format_suggestion
from perdure_flow.isolation.patterns import search_pattern, validate_pattern
from perdure_flow.json_values import is_json_equal
from perdure_flow.templates.jinja_environment import to_text

_MATCHERS = ("$contains", "$matches", "$not")
_MIN_TYPO_SIMILARITY = 0.8
_MAX_VALUE_CHARACTERS = 300
_MAX_DIFF_LINES = 60
_CONTEXT_CHARACTERS = 40


def validate_matchers(value: Any, key_path: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    """Yield the key path and the message of each invalid pattern or misspelled matcher in `value`."""
    entries: Iterable[tuple[str | int, Any]]
    if isinstance(value, dict):
        entries = value.items()
    elif isinstance(value, list):
        entries = enumerate(value)
    else:
        return
    for key, item in entries:
        item_path = (*key_path, key)
        if key == "$matches":
            message = validate_pattern(item) if isinstance(item, str) else "not a valid regular expression"
            if message:
                yield item_path, message
        elif isinstance(key, str) and _is_misspelled_matcher(key):
            yield item_path, f"unknown matcher{format_suggestion(key, _MATCHERS)}"
        yield from validate_matchers(item, item_path)


def is_match(expected: Any, actual: Any) -> bool:
    return not any(compare_values("", expected, actual))


def compare_values(location: str, expected: Any, actual: Any) -> Iterator[str]:
    """Yield a message, prefixed with `location`, for each difference between `expected` and `actual`."""
    if isinstance(expected, dict) and expected and expected.keys() <= set(_MATCHERS):
        for matcher, operand in expected.items():
            if not _apply_matcher(matcher, operand, actual):
                yield f"{location}: expected {_format_value({matcher: operand})}, got {_format_value(actual)}"
    elif isinstance(expected, dict) and isinstance(actual, dict):
        yield from compare_subset(location, expected, actual)
        for key, value in actual.items():
            if key not in expected:
                yield f"{location}.{key}: not expected, got {_format_value(value)}"
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, (expected_item, actual_item) in enumerate(zip(expected, actual, strict=True)):
            yield from compare_values(f"{location}[{index}]", expected_item, actual_item)
    elif not is_json_equal(expected, actual):
        yield f"{location}: {_describe_mismatch(expected, actual)}"


def compare_subset(location: str, expected: Mapping[str, Any], actual: Mapping[str, Any]) -> Iterator[str]:
    """Compare the keys in `expected` as `compare_values` does, and ignore other keys in `actual`."""
    for key, value in expected.items():
        if key in actual:
            yield from compare_values(f"{location}.{key}", value, actual[key])
        else:
            suggestion = format_suggestion(key, actual)
            yield f"{location}.{key}: expected {_format_value(value)}, but the key is missing{suggestion}"


def _is_misspelled_matcher(key: str) -> bool:
    return "$" in key and key not in _MATCHERS and bool(get_close_matches(key, _MATCHERS, cutoff=_MIN_TYPO_SIMILARITY))


def _apply_matcher(matcher: str, operand: Any, actual: Any) -> bool:
    if matcher == "$not":
        return not is_match(operand, actual)
    if matcher == "$matches":
        return isinstance(actual, str) and search_pattern(operand, actual)
    if isinstance(actual, str):
        return all(to_text(substring) in actual for substring in as_list(operand))
    if isinstance(actual, dict):
        return isinstance(operand, dict) and not any(compare_subset("", operand, actual))
    return isinstance(actual, list) and any(is_match(operand, item) for item in actual)


def _describe_mismatch(expected: Any, actual: Any) -> str:
    if isinstance(expected, list) and isinstance(actual, list):
        return f"expected {len(expected)} item(s), got {len(actual)}: {_format_value(actual)}"
    if isinstance(expected, str) and isinstance(actual, str):
        is_multiline = "\n" in expected.strip() or "\n" in actual.strip()
        diff = format_diff(expected, actual, "expected", "got") if is_multiline else ""
        if diff:
            return "\n".join(["differs", *diff.split("\n")[:_MAX_DIFF_LINES]])
        # A long common prefix is omitted, so that the first difference is visible.
        start_index = _get_common_prefix_length(expected, actual) - _CONTEXT_CHARACTERS
        if start_index > _CONTEXT_CHARACTERS:
            expected = f"…{expected[start_index:]}"
            actual = f"…{actual[start_index:]}"
    return f"expected {_format_value(expected)}, got {_format_value(actual)}"


def _get_common_prefix_length(first: str, second: str) -> int:
    max_length = min(len(first), len(second))
    return next((index for index in range(max_length) if first[index] != second[index]), max_length)


def _format_value(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_CHARACTERS else f"{text[:_MAX_VALUE_CHARACTERS]}…"
