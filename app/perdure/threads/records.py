"""The records that describe threads."""

from datetime import datetime
from typing import Any

from perdure.records import Record


class ThreadSummary(Record):
    id: str
    title: str
    """The start of the thread's first user message."""
    flow: str | None
    """The flow of the thread's latest run; null if all its runs have been pruned."""
    turns: int
    created: datetime
    updated: datetime


class Turn(Record):
    run: str
    time: datetime
    messages: list[dict[str, Any]]


class ThreadRecord(Record):
    id: str
    turns: list[Turn]

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The messages of all turns, usable as a context."""
        return [message for turn in self.turns for message in turn.messages]
