"""The structure of a JSON Schema in each draft, and conversion of older drafts to 2020-12."""

import json
import re
from collections.abc import Iterator
from typing import Any

lazy from perdure_flow.definition.base import KeyPath, Schema

LATEST_DRAFT = "https://json-schema.org/draft/2020-12/schema"
DEFINITION_KEYWORDS = ("$defs", "definitions")

_DRAFTS = {
    draft.partition("://")[2].rstrip("#"): draft
    for draft in (
        LATEST_DRAFT,
        "https://json-schema.org/draft/2019-09/schema",
        "http://json-schema.org/draft-07/schema#",
        "http://json-schema.org/draft-06/schema#",
        "http://json-schema.org/draft-04/schema#",
    )
}
_MAPPING_KEYWORDS = {*DEFINITION_KEYWORDS, "properties", "patternProperties", "dependentSchemas", "dependencies"}
_APPLICATOR_KEYWORDS = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "items", "prefixItems", "additionalItems", "contains"),
    *("additionalProperties", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
}


def get_draft(schema: Schema) -> str:
    """Return the URI of the draft that `schema` declares, or of the latest if it declares none that is known."""
    return _DRAFTS.get(str(schema.get("$schema")).partition("://")[2].rstrip("#"), LATEST_DRAFT)


def iter_subschemas(schema: Schema) -> Iterator[tuple[KeyPath, Schema]]:
    """Yield the subschemas directly inside `schema` that are objects, each with its path."""
    for keyword, value in schema.items():
        children: list[tuple[KeyPath, Any]] = []
        if keyword in _MAPPING_KEYWORDS and isinstance(value, dict):
            children = [((keyword, name), child) for name, child in value.items()]
        elif keyword in _APPLICATOR_KEYWORDS and isinstance(value, list):
            children = [((keyword, index), child) for index, child in enumerate(value)]
        elif keyword in _APPLICATOR_KEYWORDS:
            children = [((keyword,), value)]
        yield from ((path, child) for path, child in children if isinstance(child, dict))


def walk_schema(schema: Schema, key_path: KeyPath = ()) -> Iterator[tuple[KeyPath, Schema]]:
    """Yield `schema` and every subschema that is an object. Data, such as a `const` or a `default`, is not entered."""
    yield key_path, schema
    for path, child in iter_subschemas(schema):
        yield from walk_schema(child, (*key_path, *path))


def has_nested_id(schema: Schema) -> bool:
    """Return whether a subschema has its own base URI, so that a `$ref` in it is not relative to the root."""
    return any(
        key_path and isinstance(subschema.get("$id", subschema.get("id")), str)
        for key_path, subschema in walk_schema(schema)
    )


def upgrade_schema(schema: Schema) -> Schema:
    """Return `schema` in draft 2020-12 if it uses syntax that only older drafts allow, and otherwise unchanged."""
    upgraded: Schema = json.loads(json.dumps(schema))
    subschemas = [subschema for _, subschema in walk_schema(upgraded)]
    for subschema in subschemas:
        _upgrade_keywords(subschema)
    if isinstance(upgraded.get("required"), bool):
        del upgraded["required"]
    if upgraded == schema and not re.search("draft-0[0-4]", str(schema.get("$schema"))):
        return schema
    for subschema in subschemas:
        subschema.pop("$schema", None)
        if isinstance(subschema.get("id"), str):
            subschema["$id"] = subschema.pop("id")
            _upgrade_keywords(subschema)
        if isinstance(subschema.get("$ref"), str):
            subschema["$ref"] = re.sub(r"(?<!/properties)/items/(?=[0-9]+(/|$))", "/prefixItems/", subschema["$ref"])
    return upgraded


def _upgrade_keywords(schema: Schema) -> None:
    for bound, exclusive_bound in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive_bound), bool) and schema.pop(exclusive_bound) and bound in schema:
            schema[exclusive_bound] = schema.pop(bound)
    if isinstance(schema.get("items"), list):
        if prefix_items := schema.pop("items"):
            schema["prefixItems"] = prefix_items
        if "additionalItems" in schema:
            schema["items"] = schema.pop("additionalItems")
    if isinstance(schema.get("$id"), str) and schema["$id"].startswith("#"):
        anchor = schema.pop("$id")[1:]
        if re.fullmatch(r"[A-Za-z_][-A-Za-z0-9._]*", anchor):
            schema["$anchor"] = anchor
    if schema.get("type") == "any":
        del schema["type"]
    if "divisibleBy" in schema:
        schema["multipleOf"] = schema.pop("divisibleBy")
    # Draft 3 marks a required property in the property's own schema. Parents are upgraded before their children.
    children = list(iter_subschemas(schema))
    required_names = [path[1] for path, child in children if path[0] == "properties" and child.get("required") is True]
    for _, child in children:
        if isinstance(child.get("required"), bool):
            del child["required"]
    if required_names:
        listed_names = schema["required"] if isinstance(schema.get("required"), list) else []
        schema["required"] = [*listed_names, *(name for name in required_names if name not in listed_names)]
