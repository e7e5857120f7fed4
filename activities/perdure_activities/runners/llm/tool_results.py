"""Converting the results of tool calls to messages for the model, and to the node's outputs."""

from http import HTTPStatus
from typing import Any

from perdure_activities.runners.llm.state import PendingToolCall
from perdure_activities.runtime.step import Step
from perdure_activities.tools.output_format import describe_file, format_command_output, truncate_for_model
from perdure_flow.contracts.ops import ToolResult
from perdure_flow.conversation.messages import Message, ModelToolCall, is_file
from perdure_flow.templates.jinja_environment import MAIN_FIELDS, to_text


def create_tool_message(call: ModelToolCall | PendingToolCall, text: str) -> Message:
    return {"role": "tool", "content": truncate_for_model(text), "tool_name": call["name"], "tool_call_id": call["id"]}


async def build_result_messages(
    step: Step, calls: list[PendingToolCall], results: list[ToolResult | None]
) -> list[Message]:
    """Return a redacted tool message for each of the previous turn's `calls`."""
    redactor = step.environment.get_redactor(for_tools=True)
    messages = []
    for call, result in zip(calls, results, strict=True):
        text = f"Error: {call['fault']}" if result is None else await _format_result(step, call["type"], result)
        messages.append(create_tool_message(call, redactor.redact_text(text)))
    return messages


def extract_tool_outputs(messages: list[Message]) -> dict[str, Any]:
    """Return the node's `tool_calls` and `tool_results` outputs."""
    tool_calls = []
    tool_results = []
    for message in messages:
        if "tool_call_id" not in message:
            continue
        call_fields = {"id": message["tool_call_id"], "name": message.get("tool_name")}
        if message["role"] == "assistant":
            tool_calls.append({**call_fields, "arguments": message.get("arguments", {})})
        elif message["role"] == "tool":
            tool_results.append({**call_fields, "content": message["content"]})
    return {"tool_calls": tool_calls, "tool_results": tool_results}


async def _format_result(step: Step, node_type: str | None, result: ToolResult) -> str:
    outputs, edited_arguments = await step.store.blobs.unpack_all([result["output"], result.get("args")])
    prefix = "" if edited_arguments is None else f"[A person changed the arguments to {to_text(edited_arguments)}.]\n"
    if result["status"] == "skipped":
        return f"{prefix}Error: the tool's condition was not met, and it did nothing."
    if result["status"] == "diverted":
        return f"{prefix}Error ({outputs['error']['type']}): {outputs['error']['message']}"
    return prefix + _format_outputs(node_type, {name: value for name, value in outputs.items() if name != "error"})


def _format_outputs(node_type: str | None, outputs: dict[str, Any]) -> str:
    text = outputs.get("text")
    if node_type == "shell":
        return format_command_output(to_text(text or ""), outputs.get("stderr") or "", outputs.get("exit_code"))
    if node_type == "http":
        if is_file(outputs.get("file")) and not text:
            return describe_file(outputs["file"])
        status = outputs.get("status")
        if status and (status >= HTTPStatus.MULTIPLE_CHOICES or not text):
            return f"[status {status}]\n{text or ''}".rstrip()
    # The flow's author names these nodes' outputs, and one that happens to be called `text` must not hide the others.
    if node_type in ("flow", "approval", "wait") or outputs.keys().isdisjoint(MAIN_FIELDS):
        return to_text(outputs)
    return next((to_text(outputs[name]) for name in MAIN_FIELDS if outputs.get(name) is not None), "null")
