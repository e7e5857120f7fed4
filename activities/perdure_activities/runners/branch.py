"""The runner of the `branch` node, which matches a source against cases."""

import json
import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from perdure_activities.runtime.step import Step
from perdure_flow.conversation.messages import Message, get_message_text, normalize_messages
from perdure_flow.errors import StepError
from perdure_flow.isolation.patterns import search_pattern
from perdure_flow.nodes import Branch, Case
from perdure_flow.nodes.branch import is_case_equal, parse_timestamp
from perdure_flow.templates.jinja_environment import to_text

_MISSING = object()
_INTEGER = re.compile(r" *[-+]?[0-9]{1,1000} *")
_NUMBER = re.compile(r"\s*[-+]?(\d++(\.\d*+)?|\.\d++)([eE][-+]?\d+)?\s*")
_LIST_INDEX = re.compile(r"-?\d{1,9}")
_DATE_PREFIX = re.compile(r"[0-9]{4}-")
_CODE_FENCE = re.compile(r"\A\s*```\w*[ \t]*\r?\n(.*)```\s*\Z", re.S)
# The limits of the `reason` output.
_MAX_REASON_LENGTH = 1000
_MAX_SOURCE_EXCERPT_LENGTH = 100
_MAX_VALUE_EXCERPT_LENGTH = 80


async def run(node: Branch, step: Step) -> dict[str, Any]:
    source = step.field("source")
    override = step.field("override")
    if override is not None and not isinstance(override, dict):
        raise StepError("invalid_input", "`override` must be an object or null")
    messages = normalize_messages(source) if _is_context(source) else None
    if messages is not None:
        source = _get_last_assistant_text(messages)
    data, parse_error = _parse_source(source)
    if override:
        data = _apply_override(data, override)
        parse_error = None
    cases = {
        name: case.model_copy(update={"value": step.scope.render(case.value)}) for name, case in node.cases.items()
    }
    operands = {name: _find_operand(case, source, data, messages) for name, case in cases.items()}
    if parse_error and all(operand is _MISSING for operand in operands.values()):
        if node.strict:
            raise StepError("invalid_input", parse_error)
        matched_names: list[str] = []
        reason: str | None = parse_error
    else:
        matched_names = _match_cases(node, cases, operands)
        reason = None if matched_names else _describe_mismatch(cases, operands)
    return {
        **{name: name in matched_names for name in cases},
        "otherwise": not matched_names,
        "reason": reason,
        "context": messages if node.context is None else normalize_messages(step.field("context")),
        "schema_hint": node.infer_source_schema(),
    }


def _is_context(source: Any) -> bool:
    if not isinstance(source, list) or not source:
        return False
    return all(isinstance(item, dict) and "role" in item and "content" in item for item in source)


def _get_last_assistant_text(messages: list[Message]) -> str | None:
    return next((get_message_text(message) for message in reversed(messages) if message["role"] == "assistant"), None)


def _parse_source(source: Any) -> tuple[Any, str | None]:
    """Return the data in `source` and None, or `_MISSING` and an error message if it is text that is not JSON."""
    if not isinstance(source, str):
        return source, None
    fence_match = _CODE_FENCE.match(source)
    try:
        return json.loads(fence_match[1] if fence_match else source), None
    except (ValueError, RecursionError) as error:
        return _MISSING, f"the source is not JSON ({error}): {source[:_MAX_SOURCE_EXCERPT_LENGTH]!r}"


def _apply_override(data: Any, override: Any) -> Any:
    """Merge `override` into `data` recursively. Anything but an object replaces the value."""
    if not (isinstance(data, dict) and isinstance(override, dict)):
        return override
    return {**data, **{key: _apply_override(data.get(key), value) for key, value in override.items()}}


def _find_operand(case: Case, source: Any, data: Any, messages: list[Message] | None) -> Any:
    """Return the value that `case` tests, or `_MISSING`."""
    if not case.field:
        compares_text = data is _MISSING or (isinstance(case.value, str) and not isinstance(data, str | list | dict))
        return source.strip() if isinstance(source, str) and compares_text else data
    keys = case.field.split(".")
    value = _get_nested_value(data, keys)
    if value is _MISSING and messages is not None:
        return _get_nested_value(messages, keys[1:] if keys[0] == "messages" else keys)
    return value


def _get_nested_value(value: Any, keys: list[str]) -> Any:
    for key in keys:
        if isinstance(value, dict) and key in value:
            value = value[key]
        elif isinstance(value, list) and _LIST_INDEX.fullmatch(key) and -len(value) <= int(key) < len(value):
            value = value[int(key)]
        else:
            return _MISSING
    return value


def _match_cases(node: Branch, cases: dict[str, Case], operands: dict[str, Any]) -> list[str]:
    matched_names = []
    for name, case in cases.items():
        if operands[name] is not _MISSING and _OPERATORS[case.op](operands[name], case.value):
            matched_names.append(name)
            if node.match == "first":
                break
    return matched_names


def _describe_mismatch(cases: dict[str, Case], operands: dict[str, Any]) -> str:
    operands_by_field = {cases[name].field or "the source": operand for name, operand in operands.items()}
    descriptions = [f"{field} is {_format_operand(operand)}" for field, operand in operands_by_field.items()]
    return f"no case matched: {', '.join(descriptions)}"[:_MAX_REASON_LENGTH]


def _format_operand(operand: Any) -> str:
    return "missing" if operand is _MISSING else json.dumps(operand, ensure_ascii=False)[:_MAX_VALUE_EXCERPT_LENGTH]


def _has_item(container: Any, item: Any) -> bool:
    """Return whether `item` is a substring of a string, an item of a list or a key of an object."""
    if isinstance(container, str):
        return item is not None and to_text(item) in container
    return isinstance(container, list | dict) and any(is_case_equal(member, item) for member in container)


def _to_number(value: Any) -> float | int | None:
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        # A float cannot distinguish long ids.
        return int(value) if _INTEGER.fullmatch(value) else float(value)
    return value if type(value) in (int, float) else None


def _compare_values(compare: Callable[[Any, Any], Any], actual: Any, expected: Any) -> bool:
    """Apply `compare` to the two values as numbers, or else as timestamps, or else as text."""
    actual_number = _to_number(actual)
    expected_number = _to_number(expected)
    if actual_number is not None and expected_number is not None:
        return bool(compare(actual_number, expected_number))
    actual_time = parse_timestamp(actual)
    expected_time = parse_timestamp(expected)
    if actual_time is not None and expected_time is not None:
        # A timestamp without a UTC offset takes the offset of the other.
        actual_time = actual_time.replace(tzinfo=actual_time.tzinfo or expected_time.tzinfo)
        expected_time = expected_time.replace(tzinfo=expected_time.tzinfo or actual_time.tzinfo)
        return bool(compare(actual_time, expected_time))
    if not (isinstance(actual, str) and isinstance(expected, str)) or expected_number is not None:
        return False
    if expected_time is not None and not _DATE_PREFIX.match(actual):
        return False  # As text, "unknown" would be later than any date.
    return bool(compare(actual, expected))


def _is_pattern_match(actual: Any, pattern: Any) -> bool:
    return actual is not None and search_pattern(to_text(pattern), to_text(actual))


_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "truthy": lambda actual, _: bool(actual),
    "exists": lambda actual, _: actual is not None,
    "equals": is_case_equal,
    "not_equals": lambda actual, expected: not is_case_equal(actual, expected),
    "contains": _has_item,
    "in": lambda actual, choices: isinstance(choices, list) and _has_item(choices, actual),
    "greater_than": partial(_compare_values, operator.gt),
    "less_than": partial(_compare_values, operator.lt),
    "at_least": partial(_compare_values, operator.ge),
    "at_most": partial(_compare_values, operator.le),
    "matches": _is_pattern_match,
}
