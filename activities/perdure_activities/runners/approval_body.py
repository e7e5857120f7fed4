"""Building the body of a request, which is what a person sees and answers, and rendering its timers."""

from contextlib import suppress
from itertools import takewhile
from typing import Any

from pydantic_core import to_jsonable_python

from perdure_activities.runtime.step import Step
from perdure_flow.contracts.node_paths import UNDO_SUFFIX
from perdure_flow.contracts.ops import Question, RequestKind
from perdure_flow.definition.approval_answers import get_displayed_fields
from perdure_flow.definition.base import MAX_SECONDS, KeyPath
from perdure_flow.definition.node import Approve, Node
from perdure_flow.errors import StepError
from perdure_flow.nodes import Approval, Http, Wait
from perdure_flow.nodes.requests import RequestNode
from perdure_flow.templates.template import is_template, iter_strings, parse_template
from perdure_flow.truncation import truncate_for_message
lazy from perdure_activities.runners.http import render_escaped_fields


def build_request_body(node: Node, step: Step, question: Question) -> dict[str, Any]:
    """Return the fields that depend on the request's kind."""
    kind = question["kind"]
    if kind == "approval":
        assert isinstance(node, Approval)
        return {"message": step.text("message"), "schema": node.schema_}
    if kind == "wait":
        assert isinstance(node, Wait)
        return {"message": node.description, "schema": node.schema_}
    if kind == "undo":
        return _build_undo_body(step, question["fields"])
    if kind not in ("tool", "node"):
        return {"message": question["message"], "arguments": _render_arguments(node, step)}
    settings = node.approve if isinstance(node.approve, Approve) else Approve()
    body: dict[str, Any] = {"message": settings.message and step.scope.render_text(settings.message)}
    if kind == "tool":
        body["tool"] = step.base_scope["tool"]
        body["arguments"] = step.base_scope["args"]
        body["schema"] = step.base_scope["parameters"]
    else:
        body["arguments"] = _render_arguments(node, step)
    return body


def render_request_timers(node: Node, step: Step, kind: RequestKind) -> tuple[float, float]:
    """Return the timeout and the reminder interval of the node's request of `kind`, in seconds. 0 disables either."""
    settings: RequestNode | Approve = Approve()
    if kind == node.kind and isinstance(node, RequestNode):
        settings = node
    elif kind in ("tool", "node") and isinstance(node.approve, Approve):
        settings = node.approve
    return (
        _render_seconds(step, "timeout", settings.timeout),
        _render_seconds(step, "reminder_interval", settings.reminder_interval),
    )


def _render_seconds(step: Step, key: str, source: float | str | None) -> float:
    value = step.scope.render(source)
    if value is None:
        return 0
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and 0 <= float(value) <= MAX_SECONDS:
            return float(value)
    actual = truncate_for_message(repr(value))
    raise StepError("invalid_input", f"`{key}` must be a number of seconds from 0 to {MAX_SECONDS:,}, not {actual}")


def _render_arguments(node: Node, step: Step) -> dict[str, Any]:
    """Return the node's displayed fields as JSON values, with their templates rendered."""
    arguments = {
        key: step.field(name) if name in node.templated else getattr(node, name)
        for key, name in get_displayed_fields(node).items()
    }
    if isinstance(node, Http):
        arguments |= render_escaped_fields(node, step)
    json_arguments: dict[str, Any] = to_jsonable_python(arguments)
    return json_arguments


def _build_undo_body(step: Step, output_names: list[str] | None) -> dict[str, Any]:
    path = step.path.removesuffix(UNDO_SUFFIX)
    message = f"{path} may or may not have taken effect. Approve to run its undo; reject to skip the undo."
    if output_names is None:
        return {"message": message}
    schema = _build_output_schema(step, output_names)
    return {"message": f"{message} The undo reads the outputs of {path}, so provide them as data.", "schema": schema}


def _build_output_schema(step: Step, output_names: list[str]) -> dict[str, Any]:
    """Return a schema that requires each output that the undo reads, so that a mistyped answer is rejected."""
    node_name = step.site.name.removesuffix(UNDO_SUFFIX)
    key_paths: list[KeyPath] = [(output_name,) for output_name in output_names]
    for _, source in (*step.node.iter_templates(), *iter_strings(step.node.vars)):
        if is_template(source):
            references = parse_template(source).references
            key_paths += [path[1:] for path, is_certain in references if path[0] == node_name and is_certain]
    schema: dict[str, Any] = {"type": "object"}
    for key_path in key_paths:
        subschema = schema
        for key in takewhile(lambda key: isinstance(key, str), key_path):
            subschema["type"] = "object"
            subschema["required"] = list(dict.fromkeys([*subschema.get("required", ()), key]))
            subschema = subschema.setdefault("properties", {}).setdefault(key, {})
    return schema
