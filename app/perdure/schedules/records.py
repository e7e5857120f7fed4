"""The records that describe schedules and their firings. Scheduled times are in the schedule's time zone."""

from datetime import datetime
from typing import Literal

from perdure.records import Record


class FiringRecord(Record):
    """What happened at one scheduled time, or at consecutive times that were skipped for the same reason."""

    time: datetime
    last_time: datetime
    count: int
    """The number of times from `time` to `last_time`."""
    source: Literal["schedule", "catchup", "backfill", "manual"]
    status: Literal["queued", "starting", "started", "skipped", "failed"]
    """`failed` means that no run could be started."""
    run: str | None = None
    """The id of the run that it started."""
    run_status: str | None = None
    """None if there is no run, or if it was pruned."""
    reason: Literal["overlap", "missed", "queue_full", "cancelled"] | None = None
    """Why it was skipped."""
    blocking_run: str | None = None
    """The unfinished run that caused the skip."""
    message: str | None = None
    """Why it was skipped or could not start, in words."""


class ScheduleRecord(Record):
    id: str
    """Unique in the store. `FLOW/NAME` also identifies a schedule, unless several served directories have it."""
    flow: str
    name: str
    file: str | None
    """The flow's file."""
    cron: str | None
    timezone: str
    interval: int | None
    overlap: Literal["skip", "queue", "allow"]
    catchup: Literal["last", "all", "none"]
    max_cost: float | None
    max_tokens: int | None
    status: Literal["active", "paused", "blocked", "overdue"]
    """`blocked`: a waiting, paused or interrupted run prevents later runs. `overdue`: no server has handled a time."""
    paused: datetime | None
    pause_reason: str | None
    blocking_run: str | None
    """The run that makes it `blocked`."""
    queued: int
    """The number of firings that have yet to start."""
    next_times: list[datetime]
    """Empty while it is paused."""
    last_firing: FiringRecord | None
    error: str | None
    """Why the flow's present file is invalid. The schedule keeps running the last valid version."""
    sync_error: str | None
    """Why its Temporal schedule could not be created or updated."""
    warnings: list[str]
    """Everything about it that needs attention, in words."""


class BackfillRecord(Record):
    times: list[datetime]
    """The times that were queued, or that a dry run would queue."""
    existing: int
    """The number of other times in the range, which have already run or are queued."""
    dry_run: bool
