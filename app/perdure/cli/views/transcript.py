"""Formats a conversation's messages as text."""

from collections.abc import Iterable, Iterator
from typing import Any

from perdure.cli.output import format_json, format_line


def format_transcript(messages: Iterable[dict[str, Any]]) -> str:
    """Prefix each message with its role. Continuation lines are indented, so that no text can imitate a role."""
    return "\n".join(entry.replace("\n", "\n  ") for message in messages for entry in _format_message(message))


def _format_message(message: dict[str, Any]) -> Iterator[str]:
    role = message["role"]
    content = message["content"]
    text = content if isinstance(content, str) else "\n".join(map(_format_content_part, content))
    if role == "tool":
        yield f"tool {message.get('tool_name', '')}: {format_line(text)}"
        return
    if text or "tool_name" not in message:
        yield f"{role}: {text.strip()}"
    if "tool_name" in message:
        yield f"{role} calls {message['tool_name']}: {format_json(message.get('arguments', {}), indent=None)}"


def _format_content_part(part: dict[str, Any]) -> str:
    if part["type"] == "text":
        return str(part["text"])
    return f"[{part.get('url') or part['file']['name']}]"
