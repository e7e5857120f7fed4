"""The `branch` node, and inference of a JSON Schema from its cases."""

import re
from datetime import datetime
from typing import Any, Literal

from pydantic import Field, JsonValue

from perdure_flow.definition.base import DefinitionModel, Name, Schema
from perdure_flow.definition.node import Node, TemplateSources, ValidationErrors, register
from perdure_flow.isolation.patterns import validate_pattern
from perdure_flow.json_values import get_json_type, is_json_equal
from perdure_flow.templates.template import is_template, iter_strings
lazy from perdure_flow.compiler.program import NodeSite

Operator = Literal[
    "truthy",
    "exists",
    "equals",
    "not_equals",
    "contains",
    "in",
    "greater_than",
    "less_than",
    "at_least",
    "at_most",
    "matches",
]
ORDERING_OPERATORS = ("greater_than", "less_than", "at_least", "at_most")
_TIMESTAMP = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([Tt ].{2,40})?|[0-9]{8}T.{2,40}")


class Case(DefinitionModel):
    """One test of a `branch` node."""

    field: str = ""
    """A dotted path into the source. Without it, the case tests the source itself."""
    op: Operator = "truthy"
    """The comparison operator."""
    value: JsonValue = None
    """The value to compare the field with. Its strings are templates."""

    @property
    def is_literal(self) -> bool:
        return not any(is_template(text) for _, text in iter_strings(self.value))


@register
class Branch(Node):
    """Tests the fields of a value. Other nodes route on the result with `when`."""

    kind = "quick"
    runner = "perdure_activities.runners.branch"
    templated = ("source", "override", "context")
    gives = ("otherwise", "reason", "context", "schema_hint")

    type: Literal["branch"] = "branch"
    source: JsonValue
    """The value to test: data, JSON text or a context."""
    cases: dict[Name, Case] = Field(min_length=1)
    """The tests, by name. Each becomes a boolean output."""
    match: Literal["all", "first"] = "all"
    """Whether every matching case is true, or only the first."""
    strict: bool = True
    """Fail if the source cannot be parsed. If false, such a source routes to `otherwise`, with a `reason`."""
    override: JsonValue = None
    """An object that is merged into the source before matching."""
    context: JsonValue = None
    """A conversation to pass through, if the source is not one."""

    def iter_templates(self) -> TemplateSources:
        yield from super().iter_templates()
        for name, case in self.cases.items():
            yield from iter_strings(case.value, ("cases", name, "value"))

    def get_output_schemas(self, site: NodeSite) -> dict[str, Schema]:
        return {**{name: {"type": "boolean"} for name in self.cases}, **super().get_output_schemas(site)}

    def faults(self, site: NodeSite) -> ValidationErrors:
        for name, case in self.cases.items():
            if name in (*self.gives, "error"):
                yield ("cases", name), f"a branch already has the output '{name}'; rename the case"
            if message := _validate_case(case):
                yield ("cases", name), message

    def infer_source_schema(self) -> Schema:
        """Return the schema of a source that the cases can route. It also allows a source that matches no case."""
        cases_by_field: dict[str, list[Case]] = {}
        for case in self.cases.values():
            cases_by_field.setdefault(case.field, []).append(case)
        root_schema: Schema = {}
        for field in sorted(cases_by_field, key=lambda field: field.count(".")):
            cases = cases_by_field[field]
            is_optional = all(case.op == "exists" for case in cases)
            schema = root_schema
            for key in filter(None, field.split(".")):
                schema = _ensure_child_schema(schema, key, is_optional=is_optional)
            schema.update(_infer_field_schema(cases))
        return root_schema

    def are_mutually_exclusive(self, first: str, second: str) -> bool:
        """Return whether the outputs named `first` and `second` can never both be true."""
        if first == second or not {first, second} <= {*self.cases, "otherwise"}:
            return False
        if self.match == "first" or "otherwise" in (first, second):
            return True
        first_case = self.cases[first]
        second_case = self.cases[second]
        if first_case.field != second_case.field or not (first_case.is_literal and second_case.is_literal):
            return False
        if {first_case.op, second_case.op} == {"equals", "not_equals"}:
            return is_json_equal(first_case.value, second_case.value)
        first_values = _list_accepted_values(first_case)
        second_values = _list_accepted_values(second_case)
        if first_values is None or second_values is None:
            return False
        return not any(is_case_equal(value, other) for value in first_values for other in second_values)


def parse_timestamp(value: Any) -> datetime | None:
    """Return `value` as a datetime if it is an ISO 8601 date or timestamp, and otherwise None."""
    if not isinstance(value, str) or not _TIMESTAMP.fullmatch(value):
        return None
    try:
        return datetime.fromisoformat(value.upper())
    except ValueError:
        return None


def is_case_equal(first: Any, second: Any) -> bool:
    """Implement `op: equals`: the values are equal as JSON, or are timestamps with UTC offsets for the same instant."""
    if is_json_equal(first, second):
        return True
    instant = parse_timestamp(first)
    return instant is not None and instant.tzinfo is not None and instant == parse_timestamp(second)


def _list_accepted_values(case: Case) -> list[Any] | None:
    """Return all the values that `case` matches, or None if its operator does not enumerate them."""
    if case.op == "equals":
        return [case.value]
    return case.value if case.op == "in" and isinstance(case.value, list) else None


def _validate_case(case: Case) -> str | None:
    if case.op in ("truthy", "exists"):
        return None if case.value is None else f"`{case.op}` accepts no `value`; did you mean `op: equals`?"
    if case.value is None and case.op not in ("equals", "not_equals"):
        return f"`{case.op}` needs a value"
    if not case.is_literal:
        return None
    if case.op == "in" and not isinstance(case.value, list):
        return "`in` needs a list as its value"
    if case.op in ORDERING_OPERATORS and type(case.value) not in (int, float, str):
        return f"`{case.op}` needs a number or text as its value"
    return validate_pattern(str(case.value)) if case.op == "matches" else None


def _ensure_child_schema(schema: Schema, key: str, *, is_optional: bool) -> Any:
    """Make `schema` describe a container that has `key`, and return the schema of that key's value."""
    container_type = "array" if key.isdecimal() else "object"
    if schema.get("type") != container_type:
        schema.clear()
        schema["type"] = container_type
    if container_type == "array":
        return schema.setdefault("items", {})
    if not is_optional and key not in schema.setdefault("required", []):
        schema["required"].append(key)
    return schema.setdefault("properties", {}).setdefault(key, {})


def _infer_field_schema(cases: list[Case]) -> Schema:
    """Return the schema of the field that all `cases` test."""
    if all(case.op == "truthy" for case in cases):
        return {"type": "boolean"}
    values = []
    for case in cases:
        if case.is_literal:
            case_values = _list_accepted_values(case) or [case.value]
            values += [value for value in case_values if value is not None]
    types = sorted({get_json_type(value, integer_as_number=True) for value in values})
    if not types:
        return {"type": "number" if any(case.op in ORDERING_OPERATORS for case in cases) else "string"}
    if types != ["string"] and any(case.op == "contains" for case in cases):
        return {"type": "array", "items": {"type": types}}
    if types == ["string"] and all(case.is_literal and _list_accepted_values(case) for case in cases):
        unmatched_value = "other"
        while unmatched_value in values:
            unmatched_value += "_"
        return {"type": "string", "enum": [*dict.fromkeys(values), unmatched_value]}
    return {"type": types[0] if len(types) == 1 else types}
