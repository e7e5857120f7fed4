"""The types of a conversation's messages, and normalisation of the messages that users write.

A conversation is a list of plain JSON objects. Each tool call is a separate assistant message, and parallel calls are
consecutive messages:

    {"role": "assistant", "content": "", "tool_name": "stock", "tool_call_id": "a", "arguments": {"sku": "A1"}}
    {"role": "tool", "content": "3", "tool_name": "stock", "tool_call_id": "a"}
"""

import json
from typing import Any, Literal, NotRequired, TypedDict, TypeGuard, cast

from perdure_flow.errors import StepError, format_suggestion
from perdure_flow.truncation import truncate_for_message


class File(TypedDict):
    """A file value. The file's content is in the store."""

    sha256: str
    name: str
    media_type: str
    size: int


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class FilePart(TypedDict):
    type: Literal["file"]
    file: File


class UrlPart(TypedDict):
    type: Literal["url"]
    url: str
    media_type: NotRequired[str]


ContentPart = TextPart | FilePart | UrlPart


class Message(TypedDict):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | list[ContentPart]
    tool_name: NotRequired[str]
    tool_call_id: NotRequired[str]
    arguments: NotRequired[dict[str, Any]]
    provider_data: NotRequired[dict[str, Any]]
    """Signed or opaque reasoning. It is sent back only to the `provider` and `model` that it is tagged with."""


class ModelToolCall(TypedDict):
    id: str
    name: str
    arguments: dict[str, Any]


_TEXT_ROLES = ("user", "assistant", "system")
_ROLES = ("system", "user", "assistant", "tool")
_ROLE_ALIASES = {"human": "user", "ai": "assistant", "model": "assistant", "developer": "system"}
_MESSAGE_KEYS = tuple(Message.__annotations__)
_TYPE_DESCRIPTIONS = {str: "text", dict: "an object", list: "a list", bool: "a boolean"}


def is_file(value: object) -> TypeGuard[File]:
    return isinstance(value, dict) and all(
        isinstance(value.get(key), expected_type) for key, expected_type in File.__annotations__.items()
    )


def is_content_part(value: Any) -> bool:
    match value:
        case {"type": "text", "text": str()}:
            return True
        case {"type": "file", "file": file}:
            return is_file(file)
        case {"type": "url", "url": str()}:
            return isinstance(value.get("media_type", ""), str)
    return False


def get_message_text(message: Message) -> str:
    """Return the text of `message`, without its attachments."""
    content = message["content"]
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part["type"] == "text")


def normalize_messages(context: Any) -> list[Message]:
    """Convert a `context` as a user may write it to a list of messages. Raises StepError if it is invalid.

    A message that is already normalised is returned as the same object.
    """
    if context is None:
        return []
    if not isinstance(context, list):
        message = f"a context must be a list of {{role, content}} messages, not {_describe_type(context)}"
        raise StepError("invalid_input", message)
    messages: list[Message] = []
    for position, item in enumerate(context, 1):
        # A fast path for plain text messages, which are most of a long conversation.
        if (
            type(item) is dict
            and len(item) == 2
            and type(item.get("content")) is str
            and item.get("role") in _TEXT_ROLES
        ):
            messages.append(cast(Message, item))
        elif item is not None:
            try:
                messages.append(_normalize_message(item))
            except ValueError as error:
                raise StepError("invalid_input", f"message {position} of the context {error}") from None
    return messages


def _describe_type(value: object) -> str:
    return _TYPE_DESCRIPTIONS.get(type(value), "a number")


def _normalize_message(item: Any) -> Message:
    if not isinstance(item, dict):
        raise ValueError(f"must be an object with a role and content, not {_describe_type(item)}")
    for key in item:
        if key not in _MESSAGE_KEYS:
            suggestion = format_suggestion(key, _MESSAGE_KEYS)
            raise ValueError(f"has the unknown key '{truncate_for_message(key)}'{suggestion}")
    # The empty cells of a table are null or "".
    message = {key: value for key, value in item.items() if value is not None and value != ""}
    message["role"] = _normalize_role(message.get("role", ""))
    message["content"] = _normalize_content(message.get("content", ""), is_tool_result=message["role"] == "tool")
    if not isinstance(message.get("provider_data", {}), dict):
        raise ValueError("has provider_data that is not an object")
    if message["role"] == "tool" or message.keys() & {"tool_name", "tool_call_id", "arguments"}:
        _normalize_tool_fields(message)
    return cast(Message, item if message == item else message)


def _normalize_role(value: object) -> str:
    name = str(value).strip().lower()
    if not name:
        raise ValueError("has no role")
    role = _ROLE_ALIASES.get(name, name)
    if role not in _ROLES:
        raise ValueError(f"has the role '{truncate_for_message(name)}'{format_suggestion(name, _ROLES)}")
    return role


def _normalize_tool_fields(message: dict[str, Any]) -> None:
    if message["role"] not in ("assistant", "tool"):
        raise ValueError(f"has tool fields, which a {message['role']} message cannot have")
    is_call = message["role"] == "assistant"
    for key in ("tool_call_id", "tool_name"):
        if key in message:
            message[key] = str(message[key])
        elif is_call or key == "tool_call_id":
            raise ValueError(f"is a tool {'call' if is_call else 'result'} and needs a {key}")
    if not is_call:
        return
    arguments = message.get("arguments", {})
    try:
        message["arguments"] = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError, RecursionError:
        raise ValueError("has arguments that are not valid JSON") from None
    if not isinstance(message["arguments"], dict):
        raise ValueError("has arguments that are not an object")


def _normalize_content(content: Any, *, is_tool_result: bool) -> Any:
    if isinstance(content, str):
        return content
    if is_tool_result and not (isinstance(content, list) and content and all(map(is_content_part, content))):
        return json.dumps(content, ensure_ascii=False)
    if isinstance(content, int | float):
        return json.dumps(content)
    items = content if isinstance(content, list) else [content]
    return [_normalize_part(item) for item in items]


def _normalize_part(item: Any) -> Any:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    if is_file(item):
        return {"type": "file", "file": item}
    if is_content_part(item):
        return item
    raise ValueError("has content that is not text, a file, {type: text, text}, {type: file, file} or {type: url, url}")
