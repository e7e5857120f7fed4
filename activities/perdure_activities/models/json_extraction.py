"""Extracts and validates the JSON value in a model's response. JSON is never repaired or completed.

The error messages in this module are sent to the model, so that it can correct its response.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from perdure_activities.models.json_modes import WRAPPER_PROPERTY, is_object_schema
from perdure_activities.models.json_parsing import parse_model_json
from perdure_activities.models.types import JsonObject, ModelResponse
from perdure_flow.errors import StepError
from perdure_flow.schemas.validation import format_validation_errors, validate_value

_CODE_FENCE = re.compile(r"^[ \t]*```(?:json\w*)?[ \t]*\r?\n(.*?)```[ \t\r]*$", re.M | re.S | re.I)
_JSON_START = re.compile(r"""\{(?=\s*(?:["'}]|\w+\s*:|\Z))|\[(?=\s*(?:[-"'\d\[\]{]|true|false|null|\Z))""")
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[][{}]', re.S)
_MAX_FENCE_MARKERS = 100


def extract_json(response: ModelResponse, schema: JsonObject | None) -> Any:
    """Return the JSON value in `response`, validated against `schema`, or raise an `invalid_output` StepError."""
    if response.finish_reason == "length":
        raise _build_output_error("The answer was cut off by the token limit before its JSON was complete.")
    text = response.text.strip().removeprefix("\ufeff")
    # A model that is asked for a string often omits the quotes.
    may_be_unquoted = (
        schema is not None
        and (schema.get("type") == "string" or "enum" in schema)
        and bool(text)
        and not text.startswith(("{", '"', "```"))
    )
    try:
        value = parse_model_json(text)
    except ValueError:
        if may_be_unquoted and (matches_schema(text, schema) or not (_JSON_START.search(text) or "```" in text)):
            return _unwrap_and_validate(text, schema)
        return _unwrap_and_validate(_extract_embedded_json(text, schema), schema)
    # Digits may be the requested string. Null, a boolean or a list is a string only if an `enum` lists its text.
    may_be_string = type(value) in (int, float) or (schema is not None and text in schema.get("enum", ()))
    if may_be_unquoted and may_be_string and not matches_schema(value, schema) and matches_schema(text, schema):
        return text
    return _unwrap_and_validate(value, schema)


def matches_schema(value: Any, schema: JsonObject | None) -> bool:
    return schema is None or next(validate_value(schema, value), None) is None


def _extract_embedded_json(text: str, schema: JsonObject | None) -> Any:
    """Return the single JSON value in `text`, which also contains prose or code fences."""
    values = []
    if text.count("```") <= _MAX_FENCE_MARKERS:
        for code_block in _CODE_FENCE.findall(text):
            with suppress(ValueError):
                values.append(parse_model_json(code_block))
    spans = list(_iter_bracketed_spans(text))
    if not values:
        # Prose contains square brackets too, as in "see [1]", so objects are preferred.
        object_spans = [span for span in spans if span[0] == "{"]
        expects_array = schema is not None and schema.get("type") == "array"
        if object_spans and not expects_array:
            spans = object_spans
        try:
            values = [parse_model_json(span) for span in spans]
        except ValueError as error:
            raise _build_output_error(f"The answer is not valid JSON: {error}.") from None
    if not values:
        raise _build_output_error("The answer holds no JSON.")
    if any(value != values[0] for value in values):
        raise _build_output_error("The answer holds several JSON values, where one is needed.")
    return values[0]


def _iter_bracketed_spans(text: str) -> Iterator[str]:
    """Yield each outermost bracketed span, so that a value inside malformed JSON is never mistaken for the result."""
    position = 0
    while start_match := _JSON_START.search(text, position):
        depth = 0
        for token in _STRING_OR_BRACKET.finditer(text, start_match.start()):
            if token[0] in "{[":
                depth += 1
            elif token[0] in "}]":
                depth -= 1
            if depth == 0:
                position = token.end()
                yield text[start_match.start() : position]
                break
        else:
            raise _build_output_error("The answer's JSON is incomplete: a bracket is never closed.")


def _unwrap_and_validate(value: Any, schema: JsonObject | None) -> Any:
    if schema is None:
        return value
    if is_object_schema(schema):
        # A schema that only lists properties would accept any number or string.
        if not isinstance(value, dict):
            schema = {"type": "object"}
    elif _is_wrapped(value, schema):
        value = value[WRAPPER_PROPERTY]
    if errors := format_validation_errors(validate_value(schema, value)):
        raise _build_output_error(f"The answer does not match the schema: {errors}.")
    return value


def _is_wrapped(value: Any, schema: JsonObject) -> bool:
    if not isinstance(value, dict) or list(value) != [WRAPPER_PROPERTY]:
        return False
    return matches_schema(value[WRAPPER_PROPERTY], schema) or not matches_schema(value, schema)


def _build_output_error(message: str) -> StepError:
    return StepError("invalid_output", message)
