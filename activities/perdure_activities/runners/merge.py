"""The runner of the `merge` node, which joins conversations."""

from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

from perdure_activities.runtime.step import Step
from perdure_flow.conversation.messages import Message, get_message_text, normalize_messages
from perdure_flow.errors import StepError
from perdure_flow.nodes import Merge
from perdure_flow.templates.jinja_environment import to_text
from perdure_flow.truncation import truncate_for_message


async def run(node: Merge, step: Step) -> dict[str, Any]:
    contexts = _parse_contexts(step.field("contexts"))
    messages = _move_results_after_calls(_join_contexts(contexts))
    shared_count = sum(map(len, contexts)) - len(messages)
    reply = _find_last_reply(messages)
    system_message: Message = {"role": "system", "content": to_text(step.field("system") or "")}
    if system_message["content"] and system_message not in messages:
        messages.insert(0, system_message)
    intents = [to_text(intent) for intent in _wrap_in_list(step.field("intents")) if intent not in (None, "")]
    if intents:
        separator = step.text("separator") or ""
        messages.append({"role": "user", "content": separator.join(intents)})
    data, data_count = _render_data(node, step)
    return {
        "context": messages,
        "reply": reply,
        "formatted": "\n\n".join(map(_format_message, messages)),
        "data": data,
        "stats": {
            "contexts": len(contexts),
            "messages": len(messages),
            "shared": shared_count,
            "intents": len(intents),
            "data": data_count,
            "session_id": step.field("session_id"),
        },
    }


def _wrap_in_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _render_data(node: Merge, step: Step) -> tuple[Any, int]:
    """Return the rendered `data` without its null entries, and the number of entries."""
    data = step.field("data")
    if isinstance(node.data, dict):
        data = {name: value for name, value in data.items() if value is not None}
        return data, len(data)
    if isinstance(node.data, list):
        data = [value for value in data if value is not None]
        return data, len(data)
    return data, int(data is not None)


def _find_last_reply(messages: list[Message]) -> str | None:
    for message in reversed(messages):
        if message["role"] == "assistant" and (text := get_message_text(message)):
            return text
    return None


def _parse_contexts(entries: Any) -> list[list[Message]]:
    """Parse `entries`, each of which is a context, a node that has one, or a single message.

    Consecutive single messages form one context.
    """
    contexts: list[list[Any]] = []
    single_messages: list[Any] | None = None
    for entry in _wrap_in_list(entries):
        if isinstance(entry, dict) and "role" in entry:
            if single_messages is None:
                single_messages = []
                contexts.append(single_messages)
            single_messages.append(entry)
        elif entry is not None:
            context = entry["context"] if isinstance(entry, dict) and "context" in entry else entry
            if context is not None and not isinstance(context, list):
                actual = truncate_for_message(to_text(context))
                raise StepError("invalid_input", f"`contexts` must contain lists of messages, not {actual!r}")
            if context:
                contexts.append(context)
            single_messages = None
    return [normalize_messages(context) for context in contexts]


def _join_contexts(contexts: list[list[Message]]) -> list[Message]:
    """Concatenate `contexts`, without the messages that each shares with an earlier one.

    Only a common prefix is shared, with any complete exchanges that directly follow it. A message that recurs by chance
    is kept.
    """
    merged_messages: list[Message] = []
    prefix_trie: dict[bytes, Any] = {}
    seen_exchanges: set[bytes] = set()
    for context in contexts:
        message_keys = [to_json(message) for message in context]
        shared_length = _insert_into_trie(prefix_trie, message_keys)
        exchanges = [(start, end, b"".join(message_keys[start:end])) for start, end in _iter_exchange_ranges(context)]
        for start, end, exchange_key in exchanges:
            if start == shared_length and end - start > 1 and exchange_key in seen_exchanges:
                shared_length = end
        seen_exchanges.update(exchange_key for _, _, exchange_key in exchanges)
        merged_messages += context[shared_length:]
    return merged_messages


def _insert_into_trie(trie: dict[bytes, Any], keys: list[bytes]) -> int:
    """Insert `keys`, and return the length of their longest prefix that `trie` already had."""
    prefix_length = 0
    for key in keys:
        if key in trie:
            prefix_length += 1
        trie = trie.setdefault(key, {})
    return prefix_length


def _iter_exchange_ranges(context: list[Message]) -> Iterator[tuple[int, int]]:
    """Yield the start and end index of each user message with its replies."""
    starts = [index for index, message in enumerate(context) if message["role"] == "user"]
    return zip(starts, [*starts[1:], len(context)], strict=False)


def _move_results_after_calls(messages: list[Message]) -> list[Message]:
    """Move each tool result to directly after the group of calls that it answers, as providers require."""
    groups: list[list[Message]] = []
    groups_by_open_call: dict[str, list[Message]] = {}
    for message in messages:
        call_id = message.get("tool_call_id")
        if message["role"] == "tool" and call_id in groups_by_open_call:
            groups_by_open_call.pop(call_id).append(message)
            continue
        is_call = call_id is not None and message["role"] == "assistant"
        follows_call = bool(groups) and groups[-1][-1]["role"] == "assistant" and "tool_call_id" in groups[-1][-1]
        if not (is_call and follows_call):
            groups.append([])
        groups[-1].append(message)
        if is_call and call_id is not None:
            groups_by_open_call[call_id] = groups[-1]
    return [message for group in groups for message in group]


def _format_message(message: Message) -> str:
    text = get_message_text(message)
    if message["role"] == "assistant" and "tool_name" in message:
        call_text = f"{message['tool_name']}({to_text(message.get('arguments', {}))})"
        return f"assistant: {text} {call_text}".replace(":  ", ": ", 1)
    return f"{message['role']}: {text}"
