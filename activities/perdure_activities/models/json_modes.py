"""Selects the best structured output mode that a model supports.

The schema that is sent may be weaker than the original. The response is always validated against the original.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

from perdure_activities.models.schema_conversion import (
    DEFINITION_KEYWORDS,
    SchemaConverter,
    SchemaSubset,
    UnsupportedSchemaError,
    inline_references,
)
from perdure_activities.models.types import JsonObject, ModelRequest
from perdure_flow.models.profiles import ModelProfile
from perdure_flow.schemas.drafts import has_nested_id, upgrade_schema, walk_schema

WRAPPER_PROPERTY = "value"
"""Native modes require an object at the root, so any other value is requested as this property of an object."""


@dataclass(frozen=True)
class JsonMode:
    """How a request asks for JSON."""

    schema: JsonObject | None = None
    """The schema for the provider's native mode."""
    strict: bool = False
    any_object: bool = False
    """Enable the provider's mode for JSON without a schema."""
    instruction: str = ""
    """Text to append to the system prompt."""


def select_json_mode(request: ModelRequest, profile: ModelProfile, subset: SchemaSubset) -> JsonMode:
    if not request.expects_json:
        return JsonMode(instruction="Format your answer as Markdown." if request.format == "markdown" else "")
    # A grammar that allows only the schema would prevent the model from calling a tool.
    mode = "prompt" if request.tools and not profile.json_with_tools else profile.json
    any_object = mode != "prompt" or bool(request.config.json_mode)
    if request.schema is None:
        return JsonMode(any_object=any_object, instruction="Answer with JSON only.")
    schema = upgrade_schema(request.schema)
    if any_object and not is_object_schema(schema):
        schema = _wrap_in_object(schema)
    instruction = f"Answer with JSON only, valid under this JSON Schema:\n{json.dumps(schema, ensure_ascii=False)}"
    if mode == "strict" and not has_nested_id(schema):
        with suppress(UnsupportedSchemaError):
            converter = SchemaConverter(subset)
            strict_schema = converter.convert(schema if subset.supports_recursion else inline_references(schema))
            return JsonMode(strict_schema, strict=True, instruction=instruction if converter.is_lossy else "")
    if mode == "schema" or (mode == "strict" and subset.accepts_any_schema):
        return JsonMode({"type": "object", **schema}, instruction=instruction)
    return JsonMode(any_object=any_object, instruction=instruction)


def is_object_schema(schema: JsonObject) -> bool:
    if "type" in schema:
        return bool(schema["type"] == "object")
    return "properties" in schema


def build_tool_parameters(schema: JsonObject | None, profile: ModelProfile) -> JsonObject:
    """Return the object schema to send for a tool whose parameters have the given `schema`."""
    schema = {"type": "object", "properties": {}, **(schema or {})}
    if profile.inlines_refs:
        with suppress(UnsupportedSchemaError):
            return inline_references(schema)
    return schema


def _wrap_in_object(schema: JsonObject) -> JsonObject:
    """Return an object schema whose `WRAPPER_PROPERTY` has the given `schema`."""
    value_schema = json.loads(json.dumps(schema))
    references = [subschema for _, subschema in walk_schema(value_schema) if isinstance(subschema.get("$ref"), str)]
    root_keywords = {}
    if has_nested_id(value_schema) or any(not reference["$ref"].startswith("#") for reference in references):
        # With its own `$id`, the schema remains the base of its references.
        value_schema.setdefault("$id", "answer")
    else:
        value_schema.pop("$id", None)
        new_base = f"#/properties/{WRAPPER_PROPERTY}"
        for reference in references:
            reference["$ref"] = re.sub(r"^#(?=$|/(?!\$defs/|definitions/))", new_base, reference["$ref"])
        root_keywords = {key: value_schema.pop(key) for key in ("$schema", *DEFINITION_KEYWORDS) if key in value_schema}
    return {
        "type": "object",
        "properties": {WRAPPER_PROPERTY: value_schema},
        "required": [WRAPPER_PROPERTY],
        "additionalProperties": False,
        **root_keywords,
    }
