"""A compiled JSON Schema, with an upper bound on what it costs to use."""

import json
import math
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import chain, islice
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

from perdure_flow.errors import StepError, format_key_path, format_suggestion
from perdure_flow.isolation.computation import ITEM_COST, MAX_INLINE_COST, measure_cost
from perdure_flow.schemas.drafts import (
    DEFINITION_KEYWORDS,
    get_draft,
    has_nested_id,
    iter_subschemas,
    upgrade_schema,
    walk_schema,
)
from perdure_flow.schemas.pattern_translation import translate_pattern
from perdure_flow.truncation import MAX_DETAIL_LENGTH, truncate_for_message
lazy from perdure_flow.definition.base import KeyPath, Schema
lazy from perdure_flow.schemas.error_messages import describe_error
lazy from perdure_flow.surrogates import replace_surrogates

MAX_ERRORS = 50

_JSON_TYPES = ("string", "number", "integer", "boolean", "object", "array", "null")
_MAX_INLINE_SUBSCHEMAS = 500
_MAX_INLINE_PATTERN_SIZE = 3000
# These take exponential time to compile when nested.
_UNEVALUATED_KEYWORDS = {"unevaluatedProperties", "unevaluatedItems"}
_UNBOUNDED_KEYWORDS = {"$dynamicRef", "$recursiveRef"}
_UNIQUE_ITEMS_WEIGHT = 20
_CONSTANT_COST_PER_WEIGHT = 4 * ITEM_COST
# The regular expression engine is left unlimited, because the helper process has its own limits.
# At the engine's limits, `patternProperties` and `not` would give a wrong result.
_PATTERN_OPTIONS = jsonschema_rs.FancyRegexOptions(backtrack_limit=2**62, size_limit=2**30)


@lru_cache(maxsize=512)
def get_validator(schema_json: str) -> SchemaValidator:
    return SchemaValidator(schema_json)


def find_schema_errors(schema_json: str) -> list[tuple[KeyPath, str]]:
    return get_validator(schema_json).schema_errors


def find_value_errors(schema_json: str, value: Any) -> list[tuple[KeyPath, str]]:
    return get_validator(schema_json).find_value_errors(value)


class SchemaValidator:
    """A schema that is compiled on first use, so that its cost can be estimated first."""

    def __init__(self, schema_json: str) -> None:
        schema = json.loads(schema_json)
        if "\\ud" in schema_json:
            schema = replace_surrogates(schema)
        # The library does not support draft 3.
        self._schema: Schema = upgrade_schema(schema) if "draft-03" in str(schema.get("$schema")) else schema
        if isinstance(self._schema.get("$schema"), str):
            self._schema["$schema"] = get_draft(self._schema)
        self._subschemas = list(walk_schema(self._schema))
        self._has_nested_id = has_nested_id(self._schema)
        self._patterns = [
            ((*key_path, *path), pattern)
            for key_path, subschema in self._subschemas
            for path, pattern in _iter_patterns(subschema)
        ]
        self._original_patterns = {translate_pattern(pattern).source: pattern for _, pattern in self._patterns}

    @cached_property
    def can_compile_inline(self) -> bool:
        return (
            len(self._subschemas) <= _MAX_INLINE_SUBSCHEMAS
            and sum(translate_pattern(pattern).size for _, pattern in self._patterns) <= _MAX_INLINE_PATTERN_SIZE
            and not any(subschema.keys() & _UNEVALUATED_KEYWORDS for _, subschema in self._subschemas)
            and self._has_only_subschema_targets()
        )

    @cached_property
    def weight(self) -> float:
        """The maximum number of passes over a value that its validation takes, or infinity if no bound is known."""
        try:
            return self._compute_weight(self._schema, {}) if self.can_compile_inline else math.inf
        except RecursionError:
            return math.inf

    @cached_property
    def schema_errors(self) -> list[tuple[KeyPath, str]]:
        if not isinstance(self._schema.get("$schema", ""), str):
            return [(("$schema",), "must be the URI of a JSON Schema draft")]
        if errors := list(self._find_pointer_errors()):
            return [*self._find_keyword_errors(), *errors]
        try:
            self._compiled  # noqa: B018
        except jsonschema_rs.ValidationError as error:
            errors = [*self._find_keyword_errors(), *self._find_pattern_errors()]
            return errors or [self._locate_compile_error(error)]
        except ValueError as error:
            return [((), _describe_invalid_schema(error))]
        return []

    def is_valid(self, value: Any) -> bool:
        try:
            return self._compiled.is_valid(value)
        except ValueError:
            return False

    def find_value_errors(self, value: Any) -> list[tuple[KeyPath, str]]:
        for key_path, message in self.schema_errors:
            raise StepError("invalid_input", f"the schema is invalid at '{format_key_path(key_path)}': {message}")
        if self.is_valid(value):
            return []
        try:
            errors = self._list_errors(replace_surrogates(value))
            descriptions = chain.from_iterable(describe_error(error, self._original_patterns) for error in errors)
            return list(islice(descriptions, MAX_ERRORS))
        except (ValueError, RecursionError) as error:
            return [((), f"is not JSON data: {truncate_for_message(error, MAX_DETAIL_LENGTH)}")]

    def _list_errors(self, value: Any) -> list[jsonschema_rs.ValidationError]:
        if measure_cost(value) <= MAX_INLINE_COST:
            return list(islice(self._compiled.iter_errors(value), MAX_ERRORS))
        # `iter_errors` builds every error before it returns, and a large value may have millions.
        try:
            self._compiled.validate(value)
        except jsonschema_rs.ValidationError as error:
            return [error]
        return []

    @cached_property
    def _compiled(self) -> jsonschema_rs.Validator:
        schema = json.loads(json.dumps(self._schema))
        for _, subschema in list(walk_schema(schema)):
            if isinstance(subschema.get("pattern"), str):
                subschema["pattern"] = translate_pattern(subschema["pattern"]).source
            if isinstance(subschema.get("patternProperties"), dict):
                subschema["patternProperties"] = _translate_keys(subschema["patternProperties"])
        return _compile_schema(schema)

    def _find_keyword_errors(self) -> Iterator[tuple[KeyPath, str]]:
        errors: dict[KeyPath, str] = {}
        for error in islice(_get_metaschema_validator(get_draft(self._schema)).iter_errors(self._schema), MAX_ERRORS):
            key_path = tuple(error.instance_path)
            if key_path[-1:] == ("type",) and isinstance(error.instance, str):
                errors[key_path] = f"unknown type '{error.instance}'{format_suggestion(error.instance, _JSON_TYPES)}"
            else:
                errors |= {path: f"not a valid JSON Schema: {message}" for path, message in describe_error(error, {})}
        yield from errors.items()

    def _find_pattern_errors(self) -> Iterator[tuple[KeyPath, str]]:
        for key_path, pattern in self._patterns:
            try:
                _compile_schema({"pattern": translate_pattern(pattern).source})
            except jsonschema_rs.ValidationError:
                reason = f"{truncate_for_message(pattern)!r} is not a valid regular expression"
                yield key_path, _describe_invalid_schema(reason)

    def _find_pointer_errors(self) -> Iterator[tuple[KeyPath, str]]:
        if self._has_nested_id:
            return
        for key_path, reference in self._iter_references():
            if reference.startswith("#/") and self._resolve_pointer(reference) is None:
                yield key_path, f"'{reference}' does not point inside this schema"

    def _locate_compile_error(self, error: jsonschema_rs.ValidationError) -> tuple[KeyPath, str]:
        # The library reports an unresolved reference without a path, but quotes its resource, pointer or anchor.
        for key_path, reference in self._iter_references():
            if any(part and f"{part}'" in error.message for part in reference.split("#")):
                return key_path, f"'{reference}' does not point inside this schema"
        return tuple(error.instance_path), _describe_invalid_schema(error.message)

    def _iter_references(self) -> Iterator[tuple[KeyPath, str]]:
        for key_path, subschema in self._subschemas:
            if isinstance(subschema.get("$ref"), str):
                yield (*key_path, "$ref"), subschema["$ref"]

    def _has_only_subschema_targets(self) -> bool:
        """Return whether every `$ref` points to an inspected subschema, not into data or an unknown keyword."""
        subschema_ids = {id(subschema) for _, subschema in self._subschemas}
        return all(id(self._resolve_pointer(reference)) in subschema_ids for _, reference in self._iter_references())

    def _resolve_pointer(self, reference: str) -> Any:
        """Return the target of a `$ref` that is a JSON Pointer from the root, and None for any other."""
        if self._has_nested_id or not (reference == "#" or reference.startswith("#/")):
            return None
        target: Any = self._schema
        for segment in unquote(reference).split("/")[1:]:
            try:
                target = target[int(segment) if isinstance(target, list) else _unescape_segment(segment)]
            except LookupError, TypeError, ValueError:
                return None
        return target

    def _compute_weight(self, schema: Schema, weights: dict[int, float]) -> float:
        if id(schema) in weights:
            return weights[id(schema)]
        # A recursive reference reads this value, so a recursive schema has no bound.
        weights[id(schema)] = math.inf
        patterns = [translate_pattern(pattern) for _, pattern in _iter_patterns(schema)]
        if schema.keys() & _UNBOUNDED_KEYWORDS or any(pattern.needs_backtracking for pattern in patterns):
            return math.inf
        weight: float = 1 + sum(pattern.size for pattern in patterns)
        weight += sum(len(value) for value in schema.values() if isinstance(value, list | dict))
        weight += measure_cost([schema.get("enum"), schema.get("const")]) // _CONSTANT_COST_PER_WEIGHT
        weight += _UNIQUE_ITEMS_WEIGHT if schema.get("uniqueItems") else 0
        children = [child for path, child in iter_subschemas(schema) if path[0] not in DEFINITION_KEYWORDS]
        if isinstance(schema.get("$ref"), str):
            children.append(self._resolve_pointer(schema["$ref"]))
        weights[id(schema)] = weight + sum(float(self._compute_weight(child, weights)) for child in children)
        return weights[id(schema)]


def _describe_invalid_schema(reason: object) -> str:
    return f"not a valid JSON Schema: {truncate_for_message(reason, MAX_DETAIL_LENGTH)}"


def _unescape_segment(segment: str) -> str:
    return segment.replace("~1", "/").replace("~0", "~")


def _iter_patterns(schema: Schema) -> Iterator[tuple[KeyPath, str]]:
    if isinstance(schema.get("pattern"), str):
        yield ("pattern",), schema["pattern"]
    if isinstance(schema.get("patternProperties"), dict):
        yield from ((("patternProperties", pattern), pattern) for pattern in schema["patternProperties"])


def _translate_keys(subschemas: dict[str, Any]) -> dict[str, Any]:
    translated: dict[str, Any] = {}
    for pattern, subschema in subschemas.items():
        source = translate_pattern(pattern).source
        # Two spellings, such as \d and [0-9], may have one translation.
        translated[source] = {"allOf": [translated[source], subschema]} if source in translated else subschema
    return translated


def _compile_schema(schema: Schema) -> jsonschema_rs.Validator:
    # Unless it is offline, the library fetches any `$ref` that is a URL or a file.
    return jsonschema_rs.validator_for(schema, validate_formats=True, offline=True, pattern_options=_PATTERN_OPTIONS)


@lru_cache
def _get_metaschema_validator(draft: str) -> jsonschema_rs.Validator:
    return jsonschema_rs.validator_for({"$schema": draft, "$ref": draft}, validate_formats=False, offline=True)
