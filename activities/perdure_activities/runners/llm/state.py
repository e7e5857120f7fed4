"""The state that one turn of a model node passes to the next. It is stored, so its keys must never change."""

from typing import NotRequired, TypedDict

from perdure_flow.conversation.messages import Message


class PendingToolCall(TypedDict):
    """A tool call whose result the next turn adds to the conversation."""

    id: str
    name: str
    fault: str
    """The call's validation error, or an empty string if it is valid."""
    type: str | None
    """The node type that implements the tool, or None if there is no such tool."""


class AgentLoopState(TypedDict):
    context: list[Message]
    """The conversation so far."""
    start: int
    """The index in `context` of the first message that this node added."""
    turns: int
    """The number of turns in which the model has called tools."""
    candidate: NotRequired[int]
    """The index of the model that took the last turn, among the node's model and its fallbacks."""
    pending: NotRequired[list[PendingToolCall]]
    corrections: NotRequired[list[Message]]
    """An invalid response and the request to correct it. They are sent to the model, but not added to `context`."""
    reasks: NotRequired[int]
    """The number of times that the current model has been asked to correct a response."""
