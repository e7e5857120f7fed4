"""The writes that insert notifications, and the rules by which one stands for several events.

A rule is a part of the INSERT statement, so it also holds between processes and within one transaction.
"""

import time
from dataclasses import dataclass
from functools import cache
from typing import Literal

from sqlalchemy import TextClause, text

from perdure_store.database import Write
from perdure_store.schema.notifications import notifications

MergeRule = Literal["open_request", "pause", "interval"]
"""When the last notification of a topic stands for a new event: while its request is open, while its pause lasts, or
for an interval."""

_DUE_MARGIN_SECONDS = 5
"""A notification that is due sooner may be checked for obsolescence before the new event is committed."""
_LAST_OF_TOPIC = "FROM notifications n WHERE n.topic = :topic ORDER BY n.sequence DESC LIMIT 1"
_MERGE_CONDITIONS: dict[MergeRule, str] = {
    "open_request": f"""
        (n.status = 'pending' AND n.attempts = 0 AND n.due > :created + {_DUE_MARGIN_SECONDS})
        OR EXISTS (SELECT 1 FROM requests r WHERE r.run = n.source_run AND r.id = n.request AND r.status = 'open')
    """,
    "pause": """
        EXISTS (
            SELECT 1 FROM runs r WHERE r.id = n.source_run AND r.status = 'paused' AND coalesce(r.epoch, 0) = n.epoch
        )
        OR n.source_run IS NULL
        AND EXISTS (SELECT 1 FROM budgets b WHERE b.scope = n.subject AND b.pause IS NOT NULL AND b.epoch = n.epoch)
    """,
    "interval": "n.created + :interval_seconds > :created",
}


@dataclass(frozen=True)
class NotificationSource:
    """What a notification is about. Each field has the name of its column."""

    event: str
    subject_type: Literal["run", "batch", "trigger"]
    subject: str
    source_run: str | None = None
    path: str | None = None
    request: str | None = None
    epoch: int | None = None


@dataclass(frozen=True)
class Topic:
    name: str
    rule: MergeRule
    interval_seconds: float = 0
    """The minimum time between two notifications. The rule `interval` drops an early one; `open_request` delays it."""


def build_notification_insert(source: NotificationSource, topic: Topic | None, **columns: object) -> Write:
    """Return the write that inserts a notification, unless its id exists or an earlier one of `topic` stands for it."""
    now = time.time()
    row = {
        **dict.fromkeys(column.name for column in notifications.columns),
        **vars(source),
        "status": "pending",
        "attempts": 0,
        "created": now,
        "due": now,
        "not_before": now,
        **columns,
    }
    if topic is None:
        return _build_statement(None), row
    return _build_statement(topic.rule), {**row, "topic": topic.name, "interval_seconds": float(topic.interval_seconds)}


@cache
def _build_statement(rule: MergeRule | None) -> TextClause:
    values = {column.name: f":{column.name}" for column in notifications.columns}
    condition = "TRUE"
    if rule is not None:
        # Concurrent transactions compute the same number, so the unique index keeps only one of their rows.
        values["sequence"] = f"coalesce((SELECT n.sequence {_LAST_OF_TOPIC}), 0) + 1"
        delayed_time = "coalesce(n.first_attempted, n.due) + :interval_seconds"
        values["due"] = (
            f"coalesce((SELECT CASE WHEN {delayed_time} > :due THEN {delayed_time} END {_LAST_OF_TOPIC}), :due)"
            if rule == "open_request"
            else ":due"
        )
        condition = f"NOT coalesce((SELECT {_MERGE_CONDITIONS[rule]} {_LAST_OF_TOPIC}), FALSE)"
    names = ", ".join(f'"{name}"' for name in values)
    return text(
        f"INSERT INTO notifications ({names}) SELECT {', '.join(values.values())} WHERE {condition}"
        " ON CONFLICT DO NOTHING"
    )
