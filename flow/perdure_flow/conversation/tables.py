"""Conversion between a conversation and table rows, with configurable role, message and tool columns."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from perdure_flow.conversation.messages import Message, normalize_messages
from perdure_flow.errors import StepError, format_suggestion

_MESSAGE_KEYS = {
    "role": "role",
    "message": "content",
    "tool_name": "tool_name",
    "tool_call_id": "tool_call_id",
    "arguments": "arguments",
}
"""The message key that each column contains, by the column's default name."""
_TOOL_KEYS = ("tool_name", "tool_call_id", "arguments")
_TABLE_ROLES = {"user": "human", "assistant": "ai"}
# Some providers reject a tool result unless the signed reasoning of its call is sent back with it.
PROVIDER_DATA = "provider_data"


def resolve_column_names(custom_names: Mapping[str, str]) -> dict[str, str]:
    """Return the column name for each message key. `custom_names` maps default column names to their replacements."""
    for default_name in custom_names:
        if default_name not in _MESSAGE_KEYS:
            suggestion = format_suggestion(default_name, _MESSAGE_KEYS)
            raise StepError("invalid_input", f"a conversation has no column '{default_name}'{suggestion}")
    names = {key: custom_names.get(default_name, default_name) for default_name, key in _MESSAGE_KEYS.items()}
    if len({*names.values(), PROVIDER_DATA}) <= len(names):
        raise StepError("invalid_input", "each column of a conversation must have a unique name")
    return names


def from_table(rows: Iterable[Mapping[str, Any]] | None, **columns: str) -> list[Message]:
    """Return the messages in `rows`. Columns that are not part of a conversation are ignored."""
    names = resolve_column_names(columns)
    table = list(rows or ())
    if not all(isinstance(row, Mapping) for row in table):
        raise StepError("invalid_input", "a conversation table must be a list of objects, one for each row")
    table_columns = {name: None for row in table for name in row}
    has_tools = any(row.get(names[key]) for row in table for key in _TOOL_KEYS)
    for key, name in names.items():
        if table and name not in table_columns and (has_tools or key not in _TOOL_KEYS):
            suggestion = format_suggestion(name, table_columns)
            raise StepError("invalid_input", f"the conversation has no column '{name}'{suggestion}")
    messages = []
    for row in table:
        message = {key: row.get(name) for key, name in names.items()}
        message[PROVIDER_DATA] = _parse_provider_data(row.get(PROVIDER_DATA))
        messages.append(message)
    return normalize_messages(messages)


def to_table(context: Any, **columns: str) -> list[dict[str, Any]]:
    """Return `context` as rows, with the roles `human`, `ai`, `tool` and `system`, and None in unused cells."""
    names = resolve_column_names(columns)
    messages = normalize_messages(context or None)
    if any(PROVIDER_DATA in message for message in messages):
        names[PROVIDER_DATA] = PROVIDER_DATA
    rows = ({**message, "role": _TABLE_ROLES.get(message["role"], message["role"])} for message in messages)
    return [{name: row.get(key) for key, name in names.items()} for row in rows]


def _parse_provider_data(cell: Any) -> Any:
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell
