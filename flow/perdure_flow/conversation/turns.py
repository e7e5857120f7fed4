"""Assembly of a thread's conversation. An exchange is the messages of one node, and a turn is those of one run."""

from collections.abc import Iterable, Iterator
from itertools import takewhile

from perdure_flow.conversation.messages import Message


def prepend_history(history: list[Message], context: list[Message]) -> list[Message]:
    """Return `context` with the thread's `history` inserted after its leading system messages.

    Nothing is inserted if `context` already contains `history`, as it does when it comes from another node.
    """
    if not history or _contains_sequence(context, history):
        return list(context)
    system_messages = list(takewhile(lambda message: message["role"] == "system", context))
    return [*system_messages, *history, *context[len(system_messages) :]]


def extract_exchange(context: list[Message], start_index: int) -> list[Message]:
    """Return the messages that a node saves: its own, from `start_index`, back to the user message that they answer."""
    first_index = start_index
    for index in reversed(range(min(start_index + 1, len(context)))):
        if context[index]["role"] == "user":
            first_index = index
            break
    return [message for message in context[first_index:] if message["role"] != "system"]


def merge_exchanges(exchanges: Iterable[list[Message]]) -> list[Message]:
    """Concatenate a run's `exchanges` into a turn.

    A prefix that an exchange shares with the previous one, such as the user's message, is included once.
    """
    turn: list[Message] = []
    previous_exchange: list[Message] = []
    for exchange in exchanges:
        turn += exchange[_count_common_prefix(previous_exchange, exchange) :]
        previous_exchange = exchange
    return list(_drop_unanswered_calls(turn))


def _contains_sequence(messages: list[Message], sequence: list[Message]) -> bool:
    return any(
        message == sequence[0] and messages[index : index + len(sequence)] == sequence
        for index, message in enumerate(messages)
    )


def _count_common_prefix(first: list[Message], second: list[Message]) -> int:
    for index, (first_message, second_message) in enumerate(zip(first, second, strict=False)):
        if first_message != second_message:
            return index
    return min(len(first), len(second))


def _drop_unanswered_calls(turn: list[Message]) -> Iterator[Message]:
    """Yield the messages of `turn`, keeping only the text of a tool call that has no result.

    Providers reject a call without a result, so saving one would make every later turn of the thread fail.
    """
    answered_call_ids = {message["tool_call_id"] for message in turn if message["role"] == "tool"}
    for message in turn:
        if "tool_call_id" not in message or message["tool_call_id"] in answered_call_ids:
            yield message
        elif message["content"]:
            yield {"role": "assistant", "content": message["content"]}
