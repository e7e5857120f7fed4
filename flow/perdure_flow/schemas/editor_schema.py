"""The JSON Schema of flow files for editors, generated from the registry of node types."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import CoreSchema

from perdure_flow.definition.base import Schema
from perdure_flow.definition.flow import Flow
from perdure_flow.definition.node import get_node_types, parse_node
from perdure_flow.loader.prompt_files import PROMPT_FIELDS

_ANY_NODE_REFERENCE = {"$ref": "#/$defs/AnyNode"}
_NODE_MARKER = "any node"
"""A temporary key for `_ANY_NODE_REFERENCE`. Pydantic would try to resolve a `$ref` that it did not generate."""
_PROMPT_FILE_SCHEMA = {
    "type": "object",
    "properties": {"file": {"type": "string", "description": "The path of a text file, relative to the flow file."}},
    "required": ["file"],
    "additionalProperties": False,
}


class EditorSchemaGenerator(GenerateJsonSchema):
    """Generates schemas that have no field titles and that list keys in their order of declaration."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value

    def function_plain_schema(self, schema: Any) -> JsonSchemaValue:
        is_node = schema["function"]["function"] is parse_node
        return {_NODE_MARKER: True} if is_node else super().function_plain_schema(schema)

    def handle_invalid_for_json_schema(self, schema: CoreSchema | Any, error_info: str) -> JsonSchemaValue:
        return {}

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        """Replace `patternProperties` with `propertyNames`, because the former accepts keys that do not match."""
        json_schema = super().dict_schema(schema)
        for pattern, value_schema in json_schema.pop("patternProperties", {}).items():
            json_schema |= {"propertyNames": {"pattern": pattern}, "additionalProperties": value_schema}
        return json_schema


def build_flow_schema() -> Schema:
    """Return the JSON Schema of flow files, including the node types of installed plugins."""
    node_types = get_node_types()
    models: list[type[BaseModel]] = [Flow, *node_types.values()]
    references, generated_schema = models_json_schema(
        [(model, "validation") for model in models], schema_generator=EditorSchemaGenerator
    )
    definitions = _replace_node_markers(generated_schema["$defs"])
    node_references = {name: references[node_type, "validation"] for name, node_type in node_types.items()}
    definitions["AnyNode"] = _build_any_node_schema(definitions, node_references)
    llm_properties = resolve_definition(definitions, node_references["llm"])["properties"]
    for field in PROMPT_FIELDS:
        llm_properties[field]["anyOf"].append(_PROMPT_FILE_SCHEMA)
    flow_schema = definitions.pop(get_definition_name(references[Flow, "validation"]))
    tools_schema = flow_schema["properties"]["tools"]
    # A tool may also be `module:function`, or the JSON Schema of its arguments.
    tools_schema["additionalProperties"] = {
        "if": {"anyOf": [{"type": "string"}, {"required": ["type"]}, {"required": ["properties"]}]},
        "else": tools_schema["additionalProperties"],
    }
    return {
        "$schema": EditorSchemaGenerator.schema_dialect,
        **flow_schema,
        "title": "Perdure flow",
        "description": "A flow of model calls, tools, branches and merges.",
        "$defs": definitions,
    }


def get_definition_name(reference: Schema) -> str:
    """Return the key in `$defs` that the schema `{"$ref": ...}` points to."""
    return str(reference["$ref"]).rpartition("/")[2]


def resolve_definition(definitions: dict[str, Schema], reference: Schema) -> Schema:
    return definitions[get_definition_name(reference)]


def _build_any_node_schema(definitions: dict[str, Schema], node_references: dict[str, Schema]) -> Schema:
    descriptions = [
        resolve_definition(definitions, reference).get("description", "") for reference in node_references.values()
    ]
    return {
        "type": "object",
        "required": ["type"],
        "properties": {"type": {"enum": list(node_references), "enumDescriptions": descriptions}},
        # Unlike with `oneOf`, an editor then reports only the errors of the type that the node names.
        "allOf": [
            {"if": {"properties": {"type": {"const": name}}, "required": ["type"]}, "then": reference}
            for name, reference in node_references.items()
        ],
    }


def _replace_node_markers(value: Any) -> Any:
    if isinstance(value, list):
        return [_replace_node_markers(item) for item in value]
    if not isinstance(value, dict):
        return value
    keywords = {key: _replace_node_markers(item) for key, item in value.items() if key != _NODE_MARKER}
    return {**_ANY_NODE_REFERENCE, **keywords} if _NODE_MARKER in value else keywords
