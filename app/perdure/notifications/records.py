"""The records of notifications. They never contain a receiver's URL."""

from datetime import datetime
from typing import Literal

from perdure.records import Record

NotificationStatus = Literal["pending", "delivered", "failed", "obsolete"]


class NotificationRecord(Record):
    """One event for one receiver."""

    id: str
    """Also the `webhook-id` header of each attempt."""
    event: Literal["failed", "paused", "waiting", "completed", "reminder"]
    flow: str
    run: str | None = None
    batch: str | None = None
    trigger: str | None = None
    """The trigger that could not start a run."""
    receiver: str
    """The variable that contains the URL, or else the receiver's index, as in `notifications.0`."""
    status: NotificationStatus
    """`obsolete` means that the pause or the wait ended before the notification could be delivered."""
    attempts: int
    error: str | None
    """Why the last attempt failed, or why none can be made."""
    created: datetime
    finished: datetime | None
    next_attempt: datetime | None


class ReceiverTest(Record):
    """The outcome of a test notification to one receiver."""

    receiver: str
    delivered: bool
    error: str | None = None
