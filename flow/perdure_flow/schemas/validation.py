"""Validation of JSON Schemas, of values against them, and of the paths that templates read."""

import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from perdure_flow.definition.base import KeyPath, Schema
from perdure_flow.errors import StepError, format_key_path, format_suggestion
from perdure_flow.isolation.computation import ITEM_COST, MAX_INLINE_COST, measure_cost, record_cost, run_isolated
lazy from perdure_flow.schemas.compiled_validator import find_schema_errors, find_value_errors, get_validator

FILE_SCHEMA: Schema = {
    "type": "object",
    "properties": {
        "sha256": {"type": "string"},
        "name": {"type": "string"},
        "media_type": {"type": "string"},
        "size": {"type": "integer"},
    },
    "required": ["sha256", "name", "media_type", "size"],
}
_MAX_INLINE_SCHEMA_LENGTH = 100_000
_COMPILE_COST = MAX_INLINE_COST // 10
# The validator is native code, so a unit of cost takes it less time. Building its errors takes far more.
_MAX_INLINE_VERDICT_COST = 5 * MAX_INLINE_COST
_MAX_INLINE_ERRORS_COST = MAX_INLINE_COST // 2
_MAX_FORMATTED_ERRORS = 5
_OPEN_SCHEMA_KEYWORDS = (
    "additionalProperties",
    "patternProperties",
    "anyOf",
    "oneOf",
    "allOf",
    "$ref",
    "if",
    "dependentSchemas",
)
"""With any of these keywords, a value may have keys that `properties` does not list."""


def build_record_schema(*names: str, **schemas: Schema) -> Schema:
    """Return the schema of an object with the properties `names`, which may have any value, and `schemas`."""
    return {"properties": {**{name: {} for name in names}, **schemas}}


def validate_schema(schema: Schema) -> list[tuple[KeyPath, str]]:
    """Return the errors that make `schema` an invalid JSON Schema."""
    try:
        return _validate_schema_json(json.dumps(schema))
    except StepError as error:
        return [((), error.message)]
    except RecursionError:
        return [((), "the schema is nested too deeply")]


def validate_value(schema: Schema, value: Any) -> Iterator[tuple[KeyPath, str]]:
    """Return the first validation errors of `value`. Raises StepError of type `limit` if validation exceeds a limit."""
    schema_json = json.dumps(schema)
    if len(schema_json) <= _MAX_INLINE_SCHEMA_LENGTH:
        validator = get_validator(schema_json)
        value_cost = measure_cost(value) + ITEM_COST
        cost = validator.weight * value_cost
        if value_cost <= MAX_INLINE_COST and cost <= _MAX_INLINE_VERDICT_COST:
            record_cost(int(cost) * MAX_INLINE_COST // _MAX_INLINE_VERDICT_COST)
            if cost <= _MAX_INLINE_ERRORS_COST:
                return iter(validator.find_value_errors(value))
            if validator.is_valid(value):
                return iter(())
    subject = "validation against the schema"
    return iter(run_isolated(find_value_errors, schema_json, value, key=schema_json, subject=subject))


def format_validation_errors(errors: Iterable[tuple[KeyPath, str]]) -> str:
    """Return the first few `errors` as one line, which is empty if there are none."""
    return "; ".join(
        f"{format_key_path(key_path)}: {message}" if key_path else message
        for key_path, message in islice(errors, _MAX_FORMATTED_ERRORS)
    )


def validate_path(schema: Any, name: str, key_path: KeyPath) -> str | None:
    """Return an error message if the variable `name`, which satisfies `schema`, cannot have a value at `key_path`."""
    for key in key_path:
        if not isinstance(schema, dict) or _is_open_schema(schema):
            return None
        properties = schema.get("properties")
        if isinstance(key, int):
            schema = schema.get("items")
        elif schema.get("type") in ("string", "number", "integer", "boolean", "array"):
            return f"'{name}' is of type {schema['type']} and has no '{key}'"
        elif not isinstance(properties, dict):
            return None
        elif key not in properties:
            return f"'{name}' has no '{key}'{format_suggestion(key, properties)}"
        else:
            schema = properties[key]
        name = f"{name}.{key}"
    return None


def iter_property_names(value: Any) -> Iterator[str]:
    """Yield every name under a `properties` key of the JSON data `value`, at any depth."""
    if isinstance(value, dict):
        if isinstance(value.get("properties"), dict):
            yield from value["properties"]
        for item in value.values():
            yield from iter_property_names(item)
    elif isinstance(value, list):
        for item in value:
            yield from iter_property_names(item)


def _is_open_schema(schema: Schema) -> bool:
    return any(schema.get(keyword) not in (None, False) for keyword in _OPEN_SCHEMA_KEYWORDS)


@lru_cache(maxsize=512)
def _validate_schema_json(schema_json: str) -> list[tuple[KeyPath, str]]:
    if len(schema_json) <= _MAX_INLINE_SCHEMA_LENGTH and get_validator(schema_json).can_compile_inline:
        record_cost(_COMPILE_COST)
        return find_schema_errors(schema_json)
    return run_isolated(find_schema_errors, schema_json, key=schema_json, subject="compiling the schema")
