"""Validating the outputs that a person gives to a failed step."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from perdure.recovery.required_outputs import find_failing_templates
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.compiler.program import NodeSite
from perdure_flow.compiler.site_lookup import resolve_sites
from perdure_flow.definition.base import Schema
from perdure_flow.definition.inputs import ValidatedInputs
from perdure_flow.definition.node import BodyNode
from perdure_flow.errors import Fault, FlowError, UsageError, format_suggestion
from perdure_flow.isolation.computation import call_suspendable
from perdure_flow.nodes import Llm
from perdure_flow.schemas.validation import FILE_SCHEMA
from perdure_flow.surrogates import replace_surrogates
from perdure_flow.templates.jinja_environment import to_text
from perdure_flow.truncation import MAX_IDENTIFIER_LENGTH, truncate_for_message

_MAX_FAULTS = 20
_TEXT: Schema = {"type": "string"}
_INTEGER: Schema = {"type": "integer"}
_OBJECT: Schema = {"type": "object"}
_OBJECTS: Schema = {"type": "array", "items": _OBJECT}
_OUTPUT_TYPES: dict[str, dict[str, Schema]] = {
    "llm": {
        **dict.fromkeys(("thought", "finish_reason"), _TEXT),
        **dict.fromkeys(("tool_calls", "tool_results", "context"), _OBJECTS),
        **dict.fromkeys(("config", "usage"), _OBJECT),
    },
    "http": {"status": _INTEGER, "headers": _OBJECT, "text": _TEXT, "file": FILE_SCHEMA},
    "shell": {"text": _TEXT, "stderr": _TEXT, "exit_code": _INTEGER},
    "approval": {"approved": {"type": "boolean"}, "comment": _TEXT, "actor": _TEXT},
    "wait": {"timed_out": {"type": "boolean"}},
    "branch": {"otherwise": {"type": "boolean"}, "reason": _TEXT, "context": _OBJECTS},
    "merge": {"context": _OBJECTS, "reply": _TEXT, "stats": _OBJECT},
    "map": {"results": {"type": "array", "items": {"type": ["object", "null"]}}, "failures": _OBJECTS},
    "loop": {"state": _OBJECT},
}
"""The types of the built-in nodes' outputs, by node type. A node's own schemas omit those that no template needs."""


async def build_skip_outputs(
    compiled_flow: CompiledFlow, path: str, output: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return all the outputs of the failed step at `path`, with null for those that `output` omits.

    The outputs of a map's item are the map's `outputs`. Raise FlowError if `output` does not fit the step, or if a
    later template is certain to fail with it.
    """
    try:
        sites = resolve_sites(compiled_flow, path)
    except ValueError as error:
        raise UsageError(f"cannot skip {truncate_for_message(path, MAX_IDENTIFIER_LENGTH)!r}: {error}") from None
    is_item = path.endswith("]")
    schemas = _get_output_schemas(sites[-1], is_item=is_item)
    given_outputs = await _validate_outputs(compiled_flow, path, schemas, output)
    outputs = {**dict.fromkeys(schemas), **given_outputs}
    if isinstance(sites[-1].node, Llm) and outputs["text"] is None and outputs["data"] is not None:
        outputs["text"] = to_text(outputs["data"])
    failures = await call_suspendable(find_failing_templates, compiled_flow, sites, outputs, is_item)
    if failures:
        raise FlowError([Fault(message, ("output",)) for message in failures[:_MAX_FAULTS]])
    return outputs


def _get_output_schemas(site: NodeSite, *, is_item: bool) -> dict[str, Schema]:
    node = site.node
    if is_item and isinstance(node, BodyNode):
        return {name: {} for name in node.outputs}
    types = _OUTPUT_TYPES.get(node.type, {})
    return {name: types.get(name, schema) for name, schema in node.get_output_schemas(site).items()}


async def _validate_outputs(
    compiled_flow: CompiledFlow, path: str, schemas: Mapping[str, Schema], output: object
) -> dict[str, Any]:
    """Return the values of `output` that are not null, as JSON data. Raise FlowError if any does not fit `schemas`."""
    if output is None:
        return {}
    if not isinstance(output, Mapping):
        hint = f", which are {', '.join(schemas)}" if schemas else ""
        message = f"must be an object with the outputs of {path}{hint}, not {truncate_for_message(repr(output))}"
        raise FlowError([Fault(message, ("output",))])
    faults = []
    for name in islice((name for name in output if name not in schemas), _MAX_FAULTS):
        message = f"{path} has no such output{format_suggestion(name, schemas)}"
        faults.append(Fault(message, ("output", replace_surrogates(truncate_for_message(name)))))
    values = {name: value for name, value in output.items() if name in schemas and value is not None}
    validated = await ValidatedInputs.validate_async(
        {name: schemas[name] for name in values},
        values,
        flow_directory=compiled_flow.program.flow.directory,
        base_directory=None,
        is_external=False,
    )
    faults += [Fault(message, ("output", *key_path)) for key_path, message in validated.errors]
    if faults:
        raise FlowError(faults)
    return validated.values
