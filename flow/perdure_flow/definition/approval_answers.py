"""Validation of the answer to a request, and application of the edits in it."""

from typing import Any

from pydantic import ValidationError

from perdure_flow.contracts.payloads import ApprovalAnswer
from perdure_flow.definition.base import KeyPath, Schema, Secret
from perdure_flow.definition.embedded_secrets import iter_secrets
from perdure_flow.definition.node import Body, Node
from perdure_flow.errors import StepError, format_suggestion
from perdure_flow.json_values import is_json_equal
from perdure_flow.schemas.validation import format_validation_errors, validate_value
from perdure_flow.templates.template import Verbatim, map_strings

REQUEST_KINDS_WITH_DATA = ("approval", "undo")
"""The kinds of request whose approval can include `data`."""
_MAX_REPORTED_ERRORS = 3


def get_displayed_fields(node: Node) -> dict[str, str]:
    """Return the fields that an approver sees before `node` runs, as a mapping from flow key to field name."""
    common_names = {*Node.model_fields, *Body.model_fields}
    return {
        field.alias or name: name
        for name, field in type(node).model_fields.items()
        if name not in common_names and getattr(node, name) != field.default
    }


def get_changed_arguments(original_arguments: dict[str, Any], arguments: dict[str, Any] | None) -> dict[str, Any]:
    return {
        key: value
        for key, value in (arguments or {}).items()
        if key not in original_arguments or not is_json_equal(original_arguments[key], value)
    }


def apply_edits(node: Node, edits: dict[str, Any]) -> Node:
    """Return a copy of `node` with the approver's `edits`, whose strings are never rendered as templates."""
    edited_node = type(node).model_validate({**node.model_dump(exclude_defaults=True), **edits})
    edited_names = [name for key, name in get_displayed_fields(edited_node).items() if key in edits]
    verbatim_fields = {name: map_strings(getattr(edited_node, name), Verbatim) for name in edited_names}
    return edited_node.model_copy(update=verbatim_fields)


def validate_answer(request: dict[str, Any], answer: ApprovalAnswer, node: Node) -> str | None:
    """Return the reason why `answer` is invalid for `request`, or None if it is valid."""
    kind = request["kind"]
    schema = request.get("schema")
    if kind == "wait" and not answer.expired:
        return "this request waits for an event, not for an approval; send one with `perdure signal`"
    if not answer.approved:
        return None
    if answer.arguments is not None and kind not in ("tool", "node"):
        return "this request has no arguments to edit"
    if answer.data is not None and kind not in REQUEST_KINDS_WITH_DATA:
        return "this request does not accept `data`"
    if kind == "undo" and schema and answer.data is None:
        return f"this undo reads the step's outputs, so pass them as `data`: {', '.join(schema.get('required', ()))}"
    if kind in REQUEST_KINDS_WITH_DATA and schema:
        errors = _describe_validation_errors(schema, answer.data)
        return f"`data` does not match the request's schema: {errors}" if errors else None
    if kind == "tool" and answer.arguments is not None:
        errors = _describe_validation_errors(schema or {}, answer.arguments)
        return f"the arguments do not match the tool's schema: {errors}" if errors else None
    if kind == "node":
        return _validate_edits(request["arguments"], answer.arguments, node)
    return None


def validate_event(schema: Schema | None, data: Any) -> str | None:
    """Return the reason why `data` cannot be the event of a `wait` node that has `schema`, or None if it can."""
    errors = _describe_validation_errors(schema, data) if schema else ""
    return f"the event does not match the wait's schema: {errors}" if errors else None


def _describe_validation_errors(schema: Schema, value: Any) -> str:
    """Return the validation errors of `value` as one line, which is empty if it is valid.

    A value that cannot be validated is rejected like an invalid one, so that its request stays open.
    """
    try:
        return format_validation_errors(validate_value(schema, value))
    except StepError as error:
        return error.message


def _validate_edits(original_arguments: dict[str, Any], arguments: dict[str, Any] | None, node: Node) -> str | None:
    edits = get_changed_arguments(original_arguments, arguments)
    for key in edits:
        if key not in original_arguments:
            return f"the node has no argument '{key}'{format_suggestion(key, original_arguments)}"
        if get_displayed_fields(node)[key] not in node.templated:
            return f"'{key}' is fixed by the flow and cannot be edited"
    try:
        edited_node = apply_edits(node, edits)
    except ValidationError as validation_error:
        errors = validation_error.errors()[:_MAX_REPORTED_ERRORS]
        return "; ".join(f"{error['loc'][0]}: {error['msg']}" if error["loc"] else error["msg"] for error in errors)
    original_secrets = _list_secrets(node)
    if any(secret not in original_secrets for secret in _list_secrets(edited_node)):
        return "only the flow can name a secret"
    return None


def _list_secrets(node: Node) -> list[tuple[KeyPath, Secret]]:
    return [secret for name in node.templated for secret in iter_secrets(getattr(node, name), (name,))]
