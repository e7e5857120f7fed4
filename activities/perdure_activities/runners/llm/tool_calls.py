"""Validating a model's tool calls, and preparing them for the workflow. The error texts are sent to the model."""

from typing import Any

from perdure_activities.runners.llm.state import PendingToolCall
from perdure_activities.runners.llm.tool_resolution import ResolvedTool
from perdure_activities.runners.llm.tool_results import create_tool_message
from perdure_activities.runtime.step import Step
from perdure_activities.tools.access import requires_approval
from perdure_flow.contracts.payloads import ToolInvocation
from perdure_flow.contracts.plan import PlannedNode
from perdure_flow.conversation.messages import Message, ModelToolCall
from perdure_flow.errors import format_suggestion
from perdure_flow.nodes import Llm
from perdure_flow.schemas.validation import format_validation_errors, validate_value

_SKIPPED_CALL_ERROR = "it was not made, because another call in this turn was faulty; make it again"


def prepare_tool_calls(
    node: Llm, step: Step, tools: dict[str, ResolvedTool], calls: list[ModelToolCall]
) -> tuple[list[dict[str, Any] | None], list[PendingToolCall]]:
    """Return each call's serialized `ToolInvocation`, or None if it is invalid, and its entry for the next turn."""
    invocations: list[dict[str, Any] | None] = []
    pending_calls: list[PendingToolCall] = []
    for call in calls:
        validation_error = _validate_call(tools, call)
        tool = tools.get(call["name"])
        node_type = None if tool is None else _get_planned_node(step, tool).type
        pending_calls.append({"id": call["id"], "name": call["name"], "fault": validation_error, "type": node_type})
        if validation_error or tool is None:
            invocations.append(None)
        else:
            invocations.append(_create_invocation(node, step, tool, call).model_dump(exclude_defaults=True))
    return invocations, pending_calls


def build_rejection_messages(tools: dict[str, ResolvedTool], calls: list[ModelToolCall]) -> list[Message]:
    """For `tool_mode: manual`, return an error result for every call if any is invalid, and otherwise no messages."""
    validation_errors = [_validate_call(tools, call) for call in calls]
    if not any(validation_errors):
        return []
    return [
        create_tool_message(call, f"Error: {validation_error or _SKIPPED_CALL_ERROR}")
        for call, validation_error in zip(calls, validation_errors, strict=True)
    ]


def _validate_call(tools: dict[str, ResolvedTool], call: ModelToolCall) -> str:
    """Return the validation error of `call`, or an empty string if it is valid."""
    name = call["name"]
    if name not in tools:
        return f"there is no tool '{name}'{format_suggestion(name, tools)}"
    argument_errors = format_validation_errors(validate_value(tools[name].definition["parameters"], call["arguments"]))
    return f"the arguments do not match the tool's schema: {argument_errors}" if argument_errors else ""


def _get_planned_node(step: Step, tool: ResolvedTool) -> PlannedNode:
    return step.compiled_flow.plan.tools[step.site.module.get_tool_ref(tool.declared_name)]


def _create_invocation(node: Llm, step: Step, tool: ResolvedTool, call: ModelToolCall) -> ToolInvocation:
    planned_node = _get_planned_node(step, tool)
    flow = step.site.module.flow
    is_restricted = planned_node.approve or requires_approval(flow, tool.declared_name, call["arguments"])
    needs_approval = is_restricted and not node.dangerously_allow_all
    values = {"args": _get_default_arguments(step, tool) | call["arguments"], "tool": tool.mcp_name or call["name"]}
    if needs_approval:
        values["parameters"] = tool.definition["parameters"]
    packed_values = {name: step.packer.pack_value(value) for name, value in values.items()}
    return ToolInvocation(name=tool.declared_name, ref=planned_node.ref, values=packed_values, approve=needs_approval)


def _get_default_arguments(step: Step, tool: ResolvedTool) -> dict[str, Any]:
    """Return the defaults in the schema of a tool that has `run`. Functions and MCP servers apply theirs themselves."""
    declaration = step.site.module.flow.tools.get(tool.declared_name)
    if not (declaration and declaration.run):
        return {}
    properties = tool.definition["parameters"]["properties"]
    return {
        name: schema["default"]
        for name, schema in properties.items()
        if isinstance(schema, dict) and "default" in schema
    }
