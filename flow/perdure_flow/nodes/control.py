"""The control flow nodes: `map`, `loop`, `flow`, `sleep` and `fail`."""

import re
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue

from perdure_flow.contracts.payloads import RUN_CANCELLED, RUN_ENDED
from perdure_flow.definition.base import Name, Schema, Seconds
from perdure_flow.definition.node import (
    ANY_OUTPUT,
    ERROR_SCHEMA,
    BodyNode,
    Node,
    TemplateSources,
    ValidationErrors,
    register,
)
from perdure_flow.errors import format_suggestion
from perdure_flow.schemas.validation import build_record_schema
from perdure_flow.templates.template import is_template, validate_condition, wrap_expression
from perdure_flow.truncation import truncate_for_message
lazy from perdure_flow.compiler.program import NodeSite

DEFAULT_MAX_ITERATIONS = 100
MAX_ITERATIONS = 1_000_000
_RESERVED_ERROR_TYPES = ("cancelled", RUN_CANCELLED, RUN_ENDED)
_PERCENTAGE = re.compile(r"(100|[0-9]{1,2}(\.[0-9]{1,6})?) ?%")


@register
class Map(BodyNode):
    """Runs its body once for each item of a list. The body can read `item` and `index`."""

    kind = "map"
    runner = "perdure_activities.runners.map"
    templated = ("over",)

    type: Literal["map"] = "map"
    over: list[JsonValue] | str
    """The list, or a template that evaluates to it."""
    concurrency: Annotated[int, Field(ge=1, le=1000, strict=True)] = 10
    """The maximum number of items that are processed concurrently. An item that waits for a person does not count."""
    max_failures: Annotated[int, Field(ge=0, le=MAX_ITERATIONS, strict=True)] | str | None = None
    """The number of items that may fail, or a percentage such as `5%`. A failed item is null in `results`, and is
    listed in the output `failures`."""

    def get_body_variables(self, site: NodeSite) -> dict[str, Schema]:
        item_schema = site.infer_template_schema(self.over).get("items") if isinstance(self.over, str) else None
        return {"item": item_schema if isinstance(item_schema, dict) else {}, "index": {"type": "integer"}}

    def get_output_schemas(self, site: NodeSite) -> dict[str, Schema]:
        schemas: dict[str, Schema] = {"results": {"type": "array", "items": build_record_schema(*self.outputs)}}
        if self.max_failures is not None:
            failure_schema = build_record_schema(index={"type": "integer"}, error=ERROR_SCHEMA)
            schemas["failures"] = {"type": "array", "items": failure_schema}
        return schemas

    def faults(self, site: NodeSite) -> ValidationErrors:
        if isinstance(self.over, str) and not is_template(self.over):
            template = wrap_expression(truncate_for_message(self.over))
            yield ("over",), f'must be a list or a template; did you mean "{template}"?'
        if isinstance(self.max_failures, str) and not _PERCENTAGE.fullmatch(self.max_failures):
            actual = truncate_for_message(self.max_failures)
            yield ("max_failures",), f"must be a number of items, or a percentage from 0% to 100%, not {actual!r}"

    def get_plan_fields(self, site: NodeSite) -> dict[str, Any]:
        return {"concurrency": self.concurrency, "max_failures": self.max_failures}


@register
class Loop(BodyNode):
    """Runs its body repeatedly. The body can read `state` and `index`, and its outputs update `state`."""

    kind = "loop"
    runner = "perdure_activities.runners.loop"
    templated = ("state", "max")

    type: Literal["loop"] = "loop"
    state: dict[Name, JsonValue] = {}
    """The state before the first iteration."""
    until: str | bool | None = None
    """A condition that is evaluated after each iteration and ends the loop. Without it, the loop runs `max` times."""
    max: Annotated[int, Field(ge=1, le=MAX_ITERATIONS, strict=True)] | str | None = None
    """The maximum number of iterations. The default is 100."""
    on_max: Literal["fail", "continue"] = "fail"
    """What happens if `until` is still false after `max` iterations."""

    def get_body_variables(self, site: NodeSite) -> dict[str, Schema]:
        return {"state": build_record_schema(*self.state, *self.outputs), "index": {"type": "integer"}}

    def iter_body_templates(self) -> TemplateSources:
        if self.until is not None:
            yield ("until",), wrap_expression(self.until)

    def get_output_schemas(self, site: NodeSite) -> dict[str, Schema]:
        return {"state": self.get_body_variables(site)["state"], "count": {"type": "integer"}}

    def faults(self, site: NodeSite) -> ValidationErrors:
        if self.until is None and self.max is None:
            yield (), "needs `until`, `max` or both"
        if message := validate_condition(self.until):
            yield ("until",), message
        if isinstance(self.max, str) and not is_template(self.max):
            yield ("max",), "must be an integer or a template"


@register
class Subflow(Node):
    """Runs another flow file and returns its outputs."""

    kind = "flow"
    runner = "perdure_activities.runners.subflow"
    templated = ("inputs",)

    type: Literal["flow"] = "flow"
    file: str
    """The path of the subflow, relative to this flow's file."""
    inputs: dict[str, JsonValue] = {}
    """The subflow's inputs, as templates."""

    def get_output_schemas(self, site: NodeSite) -> dict[str, Schema]:
        subflow = site.find_subflow(self.file)
        return {name: {} for name in subflow.flow.outputs} if subflow else {ANY_OUTPUT: {}}

    def faults(self, site: NodeSite) -> ValidationErrors:
        subflow = site.find_subflow(self.file)
        if subflow is None:
            return
        declarations = subflow.flow.inputs
        for name in self.inputs:
            if name not in declarations:
                yield ("inputs", name), f"{self.file} has no such input{format_suggestion(name, declarations)}"
        for name, schema in declarations.items():
            if name not in self.inputs and "default" not in schema:
                yield ("inputs",), f"{self.file} needs the input '{name}'"
        if "error" in subflow.flow.outputs:
            yield ("file",), f"{self.file} has an output named 'error', which every node has already; rename it"

    def get_plan_fields(self, site: NodeSite) -> dict[str, Any]:
        return {"subflow": site.module.get_subflow_key(self.file)}


@register
class Sleep(Node):
    """Waits on a durable timer."""

    kind = "sleep"
    runner = "perdure_activities.runners.sleep"
    templated = ("seconds", "until")

    type: Literal["sleep"] = "sleep"
    seconds: Seconds | str | None = None
    """The duration of the wait."""
    until: str | None = None
    """The end of the wait, as an ISO 8601 timestamp with a UTC offset, such as 2030-01-31T09:00:00Z."""

    def faults(self, site: NodeSite) -> ValidationErrors:
        if (self.seconds is None) == (self.until is None):
            yield (), "needs `seconds` or `until`, not both"
        elif isinstance(self.seconds, str) and not is_template(self.seconds):
            yield ("seconds",), "must be a number of seconds or a template"
        elif self.until is not None and not is_template(self.until):
            try:
                parse_aware_timestamp(self.until)
            except ValueError as error:
                yield ("until",), str(error)


@register
class Fail(Node):
    """Fails on purpose. Give it a `when`, or put it after a branch."""

    kind = "quick"
    runner = "perdure_activities.runners.fail"
    templated = ("message",)

    type: Literal["fail"] = "fail"
    message: str
    """The error's message, as a template."""
    error_type: Name = "failed"
    """The error's type, by which `on_error` and `perdure runs --error` can select it."""

    def faults(self, site: NodeSite) -> ValidationErrors:
        if self.error_type in _RESERVED_ERROR_TYPES:
            yield ("error_type",), f"'{self.error_type}' is reserved; choose another type"


def parse_aware_timestamp(text: str) -> datetime:
    """Parse an ISO 8601 timestamp. Raises ValueError if it is invalid or has no UTC offset.

    Without an offset, the instant would depend on the worker's time zone.
    """
    try:
        timestamp = datetime.fromisoformat(text.strip())
    except ValueError:
        message = f"'{truncate_for_message(text)}' is not an ISO 8601 time, such as 2030-01-31T09:00:00Z"
        raise ValueError(message) from None
    if timestamp.tzinfo is None:
        raise ValueError(f"'{text}' has no time zone; add Z or an offset such as +01:00")
    return timestamp
