"""Converts an OpenAI chat request to a chat flow's message, inputs and history."""

import mimetypes
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from perdure.client.facade import AsyncClient
from perdure.web.chat.schemas import ChatMessage, ChatRequest, ToolCall
from perdure.web.errors import create_field_error
from perdure.web.input_validation import URL_NOT_ALLOWED_MESSAGE
from perdure_flow.conversation.messages import ContentPart, File
from perdure_flow.definition.base import KeyPath
from perdure_flow.definition.flow import Flow
from perdure_flow.definition.inputs import decode_data_url
from perdure_flow.surrogates import replace_lone_surrogates
from perdure_flow.truncation import truncate_for_message

type ContextRow = dict[str, Any]


@dataclass
class ChatTurnInput:
    message: str
    inputs: dict[str, Any]
    history: list[ContextRow] | None


async def convert_chat_request(body: ChatRequest, flow: Flow, client: AsyncClient) -> ChatTurnInput:
    """Convert the request's messages, and store their files. Raise FlowError if a message is invalid."""
    *earlier_messages, last_message = body.messages
    last_index = len(earlier_messages)
    if last_message.role != "user":
        raise create_field_error("must be `user` in the last message", "messages", last_index, "role")
    parts = await _convert_content(last_message, last_index, client)
    text = "\n\n".join(part["text"] for part in parts if part["type"] == "text")
    files = [part["file"] for part in parts if part["type"] == "file"]
    if not text.strip() and not files:
        raise create_field_error("is empty", "messages", last_index, "content")
    history = await _convert_history(earlier_messages, client) if body.thread is None else []
    return ChatTurnInput(text, body.inputs | _assign_files_to_input(flow, files, last_index), history or None)


async def _convert_history(messages: list[ChatMessage], client: AsyncClient) -> list[ContextRow]:
    """Convert to context rows. Unpaired tool calls and results are rejected here, before any node has run."""
    rows: list[ContextRow] = []
    pending_calls: list[ContextRow] = []
    for index, message in enumerate(messages):
        parts = await _convert_content(message, index, client)
        content = _simplify_content(parts)
        if message.role in ("tool", "function"):
            call = _pop_matching_call(pending_calls, message, index)
            call_fields = {"tool_name": call["tool_name"], "tool_call_id": call["tool_call_id"]}
            rows.append({"role": "tool", "content": content, **call_fields})
            continue
        _reject_pending_calls(pending_calls, index)
        pending_calls = _convert_tool_calls(message, index)
        if pending_calls:
            pending_calls[0]["content"] = content
            rows += pending_calls
        elif parts or message.refusal:
            rows.append({"role": message.role, "content": content or message.refusal or ""})
    _reject_pending_calls(pending_calls, len(messages))
    return rows


def _simplify_content(parts: list[ContentPart]) -> str | list[ContentPart]:
    if len(parts) == 1 and parts[0]["type"] == "text":
        return parts[0]["text"]
    return parts or ""


def _pop_matching_call(pending_calls: list[ContextRow], result: ChatMessage, index: int) -> ContextRow:
    for call_index, call in enumerate(pending_calls):
        # Some providers give their calls no id, and a `function` message never has one.
        if not result.tool_call_id or result.tool_call_id == call["tool_call_id"]:
            return pending_calls.pop(call_index)
    raise create_field_error("matches no tool call of the preceding message", "messages", index, "tool_call_id")


def _reject_pending_calls(pending_calls: list[ContextRow], index: int) -> None:
    if pending_calls:
        call_id = truncate_for_message(pending_calls[0]["tool_call_id"])
        message = f"must be a `tool` message with the result of the call {call_id!r}"
        raise create_field_error(message, "messages", index, "role")


def _convert_tool_calls(message: ChatMessage, index: int) -> list[ContextRow]:
    if message.role != "assistant":
        return []
    calls = [ToolCall(function=message.function_call)] if message.function_call else message.tool_calls or []
    rows = []
    for call_index, call in enumerate(calls):
        if call.function is not None:
            fields = {"tool_name": call.function.name, "arguments": _parse_arguments(call.function.arguments)}
        elif call.custom is not None:
            fields = {"tool_name": call.custom.name, "arguments": {"input": call.custom.input}}
        else:
            raise create_field_error("is required", "messages", index, "tool_calls", call_index, "function")
        call_id = call.id or f"call_{index}_{call_index}"
        rows.append({"role": "assistant", "content": "", "tool_call_id": call_id, **fields})
    return rows


def _parse_arguments(arguments: str | dict[str, Any] | None) -> dict[str, Any]:
    """Parse a tool call's arguments. A model wrote them, so text that is not a JSON object is kept under `input`."""
    if isinstance(arguments, dict):
        return arguments
    if arguments is None or not arguments.strip():
        return {}
    try:
        value = from_json(replace_lone_surrogates(arguments.encode()), allow_inf_nan=False)
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"input": arguments}


async def _convert_content(message: ChatMessage, index: int, client: AsyncClient) -> list[ContentPart]:
    parts: list[ContentPart] = []
    for part_index, part in enumerate(message.content):
        path = ("messages", index, "content", part_index, part.type)
        if part.type == "text" and part.text is not None:
            parts.append({"type": "text", "text": part.text})
        elif part.type == "refusal" and part.refusal is not None:
            parts.append({"type": "text", "text": part.refusal})
        elif part.type == "image_url" and part.image_url:
            parts.append(await _store_data_url(client, part.image_url.url, None, (*path, "url")))
        elif part.type == "file" and part.file:
            parts.append(await _store_data_url(client, part.file.file_data, part.file.filename, (*path, "file_data")))
        else:
            raise create_field_error("is required", *path)
    return parts


async def _store_data_url(client: AsyncClient, url: str, file_name: str | None, field_path: KeyPath) -> ContentPart:
    if not url.startswith("data:"):
        raise create_field_error(URL_NOT_ALLOWED_MESSAGE, *field_path)
    try:
        content, media_type = decode_data_url(url)
    except ValueError as error:
        raise create_field_error(str(error), *field_path) from None
    file_name = file_name or f"file{mimetypes.guess_extension(media_type) or ''}"
    return {"type": "file", "file": await client.add_file(content, file_name, media_type)}


def _assign_files_to_input(flow: Flow, files: list[File], message_index: int) -> dict[str, Any]:
    """Return `files` as the value of the first input whose type accepts them."""
    if not files:
        return {}
    for name, schema in flow.inputs.items():
        if schema.get("type") == "file" and len(files) == 1:
            return {name: files[0]}
        item_schema = schema.get("items")
        if isinstance(item_schema, dict) and item_schema.get("type") == "file":
            return {name: files}
    expected_type = "a file" if len(files) == 1 else "a list of files"
    message = f"the flow {flow.name} has no input that accepts {expected_type}"
    raise create_field_error(message, "messages", message_index, "content")
