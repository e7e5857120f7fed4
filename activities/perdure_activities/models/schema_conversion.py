"""Converts a JSON Schema to the subset that a provider's strict structured output mode supports."""

import re
from dataclasses import dataclass
from typing import Any

from perdure_activities.models.types import JsonObject
from perdure_flow.json_values import get_json_type
from perdure_flow.schemas.drafts import has_nested_id
from perdure_flow.schemas.pattern_translation import translate_pattern

DEFINITION_KEYWORDS = ("$defs", "definitions")
COMMON_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_STRUCTURAL_KEYWORDS = {
    *("type", "enum", "properties", "required", "items", "anyOf", "$ref", "additionalProperties"),
    *DEFINITION_KEYWORDS,
}
_ANNOTATION_KEYWORDS = {"title", "description"}
_UNSUPPORTED_KEYWORDS = {"allOf", "if", "patternProperties", "prefixItems", "dependentSchemas", "$dynamicRef"}
_INFERABLE_ENUM_TYPES = {"string", "boolean", "integer", "number"}
_MAX_NESTING_DEPTH = 10
# Inlining references can multiply a schema's size, and never ends for a recursive schema.
_MAX_INLINED_REFERENCES = 500
_MAX_REFERENCE_DEPTH = 12
# Providers compile a pattern into a grammar, and reject large counted repetitions and syntax beyond the basics.
_MAX_PATTERN_SIZE = 300
_UNCOMMON_PATTERN_SYNTAX = re.compile(r"\(\?(?!:)|\\(?![dDwWsSnrt])\w|\{(?![0-9]+(,[0-9]*)?\})|\[\^?\]|\\[dws]-[^\]]")


@dataclass(frozen=True)
class SchemaSubset:
    """The JSON Schema features that a provider's strict mode supports, beyond the structural keywords."""

    keywords: tuple[str, ...] = ()
    requires_closed_objects: bool = True
    """An object must list all its properties."""
    max_optional_properties: int = 0
    max_unions: int = 1000
    supports_recursion: bool = True
    accepts_any_schema: bool = False
    """A schema outside the subset is accepted as a hint, with `strict` disabled."""
    formats: tuple[str, ...] = COMMON_FORMATS
    supports_patterns: bool = True


class UnsupportedSchemaError(Exception):
    """The schema cannot be converted to the form that the provider requires."""


def inline_references(root: JsonObject) -> JsonObject:
    """Return `root` with each `$ref` replaced by its definition, or raise UnsupportedSchemaError."""
    if has_nested_id(root):
        raise UnsupportedSchemaError
    reference_count = 0

    def expand_value(value: Any, depth: int) -> Any:
        nonlocal reference_count
        if isinstance(value, list):
            return [expand_value(item, depth) for item in value]
        if not isinstance(value, dict):
            return value
        if not isinstance(value.get("$ref"), str):
            return {key: expand_value(item, depth) for key, item in value.items()}
        section, _, name = value["$ref"].removeprefix("#/").partition("/")
        definition = root.get(section, {}).get(name) if section in DEFINITION_KEYWORDS else None
        reference_count += 1
        if not isinstance(definition, dict):
            raise UnsupportedSchemaError
        if depth > _MAX_REFERENCE_DEPTH or reference_count > _MAX_INLINED_REFERENCES:
            raise UnsupportedSchemaError
        siblings = {key: item for key, item in value.items() if key != "$ref"}
        return expand_value({**definition, **siblings}, depth + 1)

    schema: JsonObject = expand_value({key: value for key, value in root.items() if key not in DEFINITION_KEYWORDS}, 0)
    return schema


class SchemaConverter:
    """Converts one schema to `subset`. It may drop a constraint, but never excludes a listed property."""

    def __init__(self, subset: SchemaSubset) -> None:
        self.is_lossy = False
        """A keyword has been dropped."""
        self._subset = subset
        self._optional_property_count = 0
        self._union_count = 0

    def convert(self, schema: Any, depth: int = 0) -> JsonObject:
        """Return `schema` with only supported keywords, or raise UnsupportedSchemaError."""
        if not isinstance(schema, dict) or depth > _MAX_NESTING_DEPTH or schema.keys() & _UNSUPPORTED_KEYWORDS:
            raise UnsupportedSchemaError
        normalized = {"anyOf" if key == "oneOf" else key: value for key, value in schema.items() if key != "$schema"}
        if "const" in normalized:
            normalized["enum"] = [normalized.pop("const")]
        converted = {key: value for key, value in normalized.items() if self._is_supported(key, normalized)}
        if "$ref" in converted:
            if not re.fullmatch(r"#(/(\$defs|definitions)/[^/]+)?", converted["$ref"]):
                raise UnsupportedSchemaError
            converted = {"$ref": converted["$ref"]}
        if len(converted) < len(normalized):
            self.is_lossy = True
        for key in converted.keys() & {"properties", *DEFINITION_KEYWORDS}:
            converted[key] = {name: self.convert(subschema, depth + 1) for name, subschema in converted[key].items()}
        if "items" in converted:
            converted["items"] = self.convert(converted["items"], depth + 1)
        if "anyOf" in converted:
            converted["anyOf"] = [self.convert(subschema, depth) for subschema in converted["anyOf"]]
        if "anyOf" in converted or isinstance(converted.get("type"), list):
            self._union_count += 1
        return self._close_schema(converted) if self._subset.requires_closed_objects else converted

    def _is_supported(self, keyword: str, schema: JsonObject) -> bool:
        if keyword in _STRUCTURAL_KEYWORDS or keyword in _ANNOTATION_KEYWORDS or keyword in self._subset.keywords:
            return True
        if "string" not in schema.get("type", ()) or "enum" in schema:
            return False
        if keyword == "format":
            return schema["format"] in self._subset.formats
        if keyword != "pattern" or not self._subset.supports_patterns:
            return False
        pattern = translate_pattern(schema["pattern"])
        is_simple = pattern.size <= _MAX_PATTERN_SIZE and not pattern.needs_backtracking
        return is_simple and not _UNCOMMON_PATTERN_SYNTAX.search(schema["pattern"])

    def _close_schema(self, schema: JsonObject) -> JsonObject:
        """Return `schema` with an explicit type and no additional properties, or raise UnsupportedSchemaError."""
        if inferred_type := _infer_type(schema):
            schema.setdefault("type", inferred_type)
        types = schema.get("type", ())
        property_names = set(schema.get("properties", ()))
        required_names = set(schema.get("required", ()))
        self._optional_property_count += len(property_names - required_names)
        if (
            not schema.keys() & {"type", "anyOf", "$ref"}
            or ("array" in types and "items" not in schema)
            or ("object" in types and (not property_names or required_names - property_names or "anyOf" in schema))
            or schema.get("additionalProperties", False) is not False
            or self._optional_property_count > self._subset.max_optional_properties
            or self._union_count > self._subset.max_unions
        ):
            raise UnsupportedSchemaError
        return {**schema, "additionalProperties": False} if "object" in types else schema


def _infer_type(schema: JsonObject) -> str | None:
    if "properties" in schema:
        return "object"
    enum_types = {get_json_type(value) for value in schema.get("enum", ())}
    return enum_types.pop() if len(enum_types) == 1 and enum_types <= _INFERABLE_ENUM_TYPES else None
