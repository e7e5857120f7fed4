"""The `window` of an `llm` node, which limits how much of a conversation is sent to the model."""

from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import Field, model_validator
from pydantic_core import to_json

from perdure_flow.conversation.messages import Message, get_message_text
from perdure_flow.definition.base import DefinitionModel
from perdure_flow.token_estimates import estimate_tokens_conservatively

_TOKENS_PER_MESSAGE = 4


class Window(DefinitionModel):
    """Limits a request to the latest part of the conversation. System messages, the last user message and the latest
    step are always sent."""

    messages: Annotated[int, Field(ge=1, strict=True)] | None = None
    """The maximum number of messages. Each tool call and each tool result counts as one."""
    tokens: Annotated[int, Field(ge=1, strict=True)] | None = None
    """The maximum number of tokens, estimated at three bytes per token."""

    @model_validator(mode="after")
    def _require_limit(self) -> Self:
        if self.messages is None and self.tokens is None:
            raise ValueError("needs `messages`, `tokens` or both")
        return self

    def apply(self, messages: list[Message]) -> list[Message]:
        """Return the system messages, the last user message, and the latest other messages that fit.

        The result starts with a user message, as providers require.
        """
        indexes = [index for index, message in enumerate(messages) if message["role"] != "system"]
        dialogue = [messages[index] for index in indexes]
        question_index = _find_last_user_index(dialogue)
        start_index = self._find_start_index(dialogue, question_index)
        dropped_indexes = {indexes[index] for index in range(start_index) if index != question_index}
        return [message for index, message in enumerate(messages) if index not in dropped_indexes]

    def _find_start_index(self, dialogue: list[Message], question_index: int | None) -> int:
        """Return the lowest valid start index in `dialogue` that fits, or the highest valid one if none fits."""
        message_count = 0
        token_count = 0
        if question_index is not None:
            message_count = 1
            token_count = estimate_message_tokens(dialogue[question_index])
        start_index = len(dialogue)
        end_index = len(dialogue)
        for candidate in _iter_start_indexes(dialogue):
            added_messages = [dialogue[index] for index in range(candidate, end_index) if index != question_index]
            message_count += len(added_messages)
            token_count += sum(map(estimate_message_tokens, added_messages))
            end_index = candidate
            if start_index < len(dialogue) and self._is_exceeded(message_count, token_count):
                break
            starts_with_question = question_index is None or candidate >= question_index
            if starts_with_question or dialogue[candidate]["role"] == "user" or candidate == 0:
                start_index = candidate
        return start_index

    def _is_exceeded(self, message_count: int, token_count: int) -> bool:
        if self.messages is not None and message_count > self.messages:
            return True
        return self.tokens is not None and token_count > self.tokens


def estimate_message_tokens(message: Message) -> int:
    byte_count = len(get_message_text(message).encode(errors="replace"))
    if "arguments" in message:
        byte_count += len(to_json(message["arguments"])) + len(message.get("tool_name", ""))
    content = message["content"]
    file_count = 0 if isinstance(content, str) else sum(part["type"] != "text" for part in content)
    return _TOKENS_PER_MESSAGE + estimate_tokens_conservatively(byte_count, file_count)


def _find_last_user_index(messages: list[Message]) -> int | None:
    return next((index for index in reversed(range(len(messages))) if messages[index]["role"] == "user"), None)


def _iter_start_indexes(messages: list[Message]) -> Iterator[int]:
    """Yield, last first, each index that is neither inside a model's turn nor between a call and its result."""
    unmatched_result_ids: set[str] = set()
    for index in reversed(range(len(messages))):
        message = messages[index]
        if message["role"] == "tool":
            unmatched_result_ids.add(message["tool_call_id"])
        elif "tool_call_id" in message:
            unmatched_result_ids.discard(message["tool_call_id"])
        if index == 0 or not (unmatched_result_ids or message["role"] == messages[index - 1]["role"] == "assistant"):
            yield index
