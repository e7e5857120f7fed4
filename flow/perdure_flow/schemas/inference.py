"""Inference of a JSON Schema from an example value."""

from typing import Any

from perdure_flow.definition.base import Schema
from perdure_flow.json_values import get_json_type


def infer_schema(example: Any) -> Schema:
    """Return a schema that `example` satisfies.

    A key is required unless some items of its list lack it. Null and an empty container constrain no content.
    """
    return _infer_common_schema([example])


def _infer_common_schema(values: list[Any]) -> Schema:
    values_by_type: dict[str, list[Any]] = {}
    for value in values:
        values_by_type.setdefault(get_json_type(value, integer_as_number=True), []).append(value)
    if set(values_by_type) <= {"null"}:
        return {}
    schemas = [_infer_typed_schema(json_type, typed_values) for json_type, typed_values in values_by_type.items()]
    return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}


def _infer_typed_schema(json_type: str, values: list[Any]) -> Schema:
    """Return the common schema of `values`, which all have the type `json_type`."""
    schema: Schema = {"type": json_type}
    if json_type == "array":
        schema["items"] = _infer_common_schema([item for value in values for item in value])
    elif json_type == "object" and any(values):
        items_by_key: dict[str, list[Any]] = {}
        for value in values:
            for key, item in value.items():
                items_by_key.setdefault(key, []).append(item)
        schema["properties"] = {key: _infer_common_schema(items) for key, items in items_by_key.items()}
        schema["required"] = [key for key, items in items_by_key.items() if len(items) == len(values)]
    return schema
