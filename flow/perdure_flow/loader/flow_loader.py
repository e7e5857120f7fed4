"""Loading of a flow file. Invalid parts are replaced with placeholders, so that the rest can still be validated."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from perdure_flow.definition.base import KeyPath, Schema
from perdure_flow.definition.flow import Flow
from perdure_flow.definition.node import ANY_OUTPUT, Node
from perdure_flow.errors import FlowError
from perdure_flow.loader.document import Document, read_document
from perdure_flow.loader.prompt_files import inline_prompt_files
from perdure_flow.truncation import truncate_for_message
lazy from perdure_flow.compiler.program import NodeSite

_NAME_RULE = "a name has at most 64 letters, digits and underscores, and does not start with a digit"
_EXPECTED_TYPES = {
    "string_type": "text",
    "int_type": "an integer",
    "int_from_float": "an integer",
    "float_type": "a number",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
    "list_type": "a list",
    "dict_type": "a mapping",
    "model_type": "a mapping",
}
"""The expected type for each of pydantic's type errors."""
_PLACEHOLDERS: dict[str | int, Any] = {
    "inputs": {"default": None},
    "outputs": None,
    "models": {},
    "providers": {"base_url": "http://unreadable"},
    "tools": {},
}
"""A valid replacement for an invalid entry in each section of a flow."""


class InvalidNode(Node):
    """The placeholder for an invalid node. It has every output, so references to it cause no further errors."""

    kind = "quick"
    type: Literal["unreadable"] = "unreadable"

    def get_output_schemas(self, site: NodeSite) -> dict[str, Schema]:
        return {ANY_OUTPUT: {}}


def read_flow(path: Path) -> Flow:
    """Load the flow file `path`, as `from_document` does."""
    return from_document(read_document(path), path.absolute().parent)


def from_document(document: Document, directory: Path) -> Flow:
    """Return the flow in `document`, whose paths are relative to `directory`.

    Recoverable errors are left in the flow's `document.errors`, which the compiler reports. Others raise FlowError.
    """
    if not isinstance(document.data, dict):
        raise FlowError([document.create_error((), "a flow is a mapping with `name` and `nodes`")])
    document = inline_prompt_files(document, directory)
    data = document.data
    errors = list(document.errors)
    while True:
        try:
            return Flow.model_validate(data).set_source(replace(document, errors=errors), directory)
        except ValidationError as validation_error:
            if data is document.data:
                # YAML aliases share values. Copy them apart, so that each use is replaced independently.
                data = json.loads(json.dumps(data))
            explanations = explain_validation_errors(validation_error.errors(), data)
            new_errors = [document.create_error(key_path, message) for key_path, (message, _) in explanations.items()]
            if all(error in errors for error in new_errors):
                raise FlowError(errors) from None
            errors += new_errors
            for key_path, (_, error_type) in explanations.items():
                _replace_invalid_value(data, key_path, error_type)


def explain_validation_errors(errors: list[ErrorDetails], data: Any) -> dict[KeyPath, tuple[str, str]]:
    """Reduce pydantic's `errors` for `data` to one message and one error type per key path.

    Pydantic reports an error for each member of a union. The member whose validation got deepest is the intended one.
    """
    errors_by_path: dict[KeyPath, list[ErrorDetails]] = {}
    for error in errors:
        errors_by_path.setdefault(_get_key_path(error, data), []).append(error)
    ancestor_paths = {key_path[:length] for key_path in errors_by_path for length in range(len(key_path))}
    explanations = {}
    for key_path, path_errors in errors_by_path.items():
        specific_errors = [error for error in path_errors if error["type"] not in (*_EXPECTED_TYPES, "unknown_value")]
        if specific_errors:
            error = specific_errors[0]
            is_key_error = error["loc"][-1:] == ("[key]",)
            explanations[key_path] = (_format_message(error), "name" if is_key_error else error["type"])
        elif key_path not in ancestor_paths:
            explanations[key_path] = (_format_mismatch(path_errors), "type")
    return explanations


def _format_message(error: ErrorDetails) -> str:
    if error["type"] == "missing":
        return "is required"
    if error["type"] == "string_pattern_mismatch" and "A-Za-z_" in error["msg"]:
        return _NAME_RULE
    return error["msg"].removeprefix("Value error, ").replace("Input should", "must").replace("String should", "must")


def _format_mismatch(errors: list[ErrorDetails]) -> str:
    """Return the message for a value that has none of the types or literal values that `errors` expect."""
    value = errors[0]["input"]
    if len(errors) == 1 and errors[0]["type"] == "unknown_value":
        return f"{errors[0]['msg']}, not {truncate_for_message(value)!r}"
    alternatives = (_EXPECTED_TYPES.get(error["type"]) or error["msg"].removeprefix("must be ") for error in errors)
    actual = truncate_for_message(json.dumps(value, ensure_ascii=False, default=str))
    return f"must be {' or '.join(dict.fromkeys(alternatives))}, not {actual}"


def _get_key_path(error: ErrorDetails, data: Any) -> KeyPath:
    """Return the location of `error` in `data`, without the names of union members that pydantic adds."""
    keys: list[str | int] = []
    for position, key in enumerate(error["loc"], 1):
        if (isinstance(data, dict) and key in data) or (isinstance(data, list) and isinstance(key, int)):
            keys.append(key)
            data = data[key]  # type: ignore[index]
        elif position == len(error["loc"]) and error["type"] in ("missing", "node_type"):
            keys.append(key)
    return tuple(keys)


def _replace_invalid_value(data: Any, key_path: KeyPath, error_type: str) -> None:
    """Remove the invalid value at `key_path` from `data`. A named entry is replaced, so that its name stays defined."""
    containers: list[Any] = [data]
    for key in key_path[:-1]:
        container: Any = containers[-1]
        if not isinstance(container, dict | list) or (isinstance(container, dict) and key not in container):
            return
        containers.append(containers[-1][key])
    if not key_path or not isinstance(containers[-1], dict | list):
        return
    section = key_path[0]
    node_depth = max((depth for depth in range(1, len(key_path)) if key_path[depth - 1] == "nodes"), default=None)
    if error_type in ("unknown_key", "name") and isinstance(containers[-1], dict):
        containers[-1].pop(key_path[-1], None)
    elif node_depth is not None and isinstance(containers[node_depth], dict):
        containers[node_depth][key_path[node_depth]] = InvalidNode()
    elif len(key_path) > 1 and section in _PLACEHOLDERS:
        containers[1][key_path[1]] = _PLACEHOLDERS[section]
    elif len(key_path) > 1 and section == "triggers":
        containers[1].pop(key_path[1], None)
    elif section == "name":
        data["name"] = "unnamed"
    elif section != "nodes":
        data.pop(section, None)
