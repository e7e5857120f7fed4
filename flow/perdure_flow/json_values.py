"""Equality and type names of JSON values."""

from typing import Any

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def is_json_equal(first: Any, second: Any) -> bool:
    """Return whether two JSON values are equal. Unlike with `==`, a boolean never equals a number, at any depth."""
    return bool(first == second) and _has_same_booleans(first, second)


def get_json_type(value: Any, *, integer_as_number: bool = False) -> str:
    """Return the JSON Schema type of `value`: "null" for None, and for any value that is not JSON data.

    Set `integer_as_number` when `value` is only an example, because an example of 10 does not rule out 10.5.
    """
    json_type = _JSON_TYPES.get(type(value), "null")
    return "number" if integer_as_number and json_type == "integer" else json_type


def _has_same_booleans(first: Any, second: Any) -> bool:
    """Return whether two values that are equal under `==` have their booleans at the same positions."""
    if isinstance(first, dict):
        return all(_has_same_booleans(item, second[key]) for key, item in first.items())
    if isinstance(first, list):
        return all(map(_has_same_booleans, first, second, strict=True))
    return isinstance(first, bool) == isinstance(second, bool)
