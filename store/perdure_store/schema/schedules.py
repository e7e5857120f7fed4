"""The tables of schedules and their firings."""

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, LargeBinary, Table, Text, text

from perdure_store.schema.base import metadata
from perdure_store.schema.core import runs

schedules = Table(
    "schedules",
    metadata,
    Column("key", Text, primary_key=True),  # The trigger's key.
    Column("scope", Text, nullable=False),
    Column("revision", BigInteger, nullable=False),  # Increases with each change to the schedule or its firings.
    Column("definition", LargeBinary, nullable=False),  # The trigger, without its inputs.
    Column("cursor", Double, nullable=False),  # Every time up to this one has been handled.
    Column("next_time", Double),  # The first time after `cursor`; null while it is paused or removed.
    Column("paused", Double),
    Column("pause_reason", LargeBinary),
    Column("is_pause_unsent", Boolean, nullable=False),  # Temporal has yet to receive the pause of a client.
    Column("removed", Double),  # When its trigger left the flow. The row keeps the pause in case the trigger returns.
    Column("sync_error", LargeBinary),  # Why its Temporal schedule could not be updated.
)

schedule_firings = Table(
    "schedule_firings",
    metadata,
    Column("schedule", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("source", Text, nullable=False),  # schedule, catchup, backfill or manual
    Column("status", Text, nullable=False),  # queued, starting, started, skipped or failed
    Column("time", Double, nullable=False),
    Column("last_time", Double, nullable=False),  # One row covers consecutive times that were skipped for one reason.
    Column("count", BigInteger, nullable=False),
    Column("recorded", Double, nullable=False),
    Column("claimed", Double),  # When a server began to start its run.
    Column("attempts", Integer, nullable=False),
    # Its run, or the run that caused the skip. The row outlives a pruned run, so that a backfill does not repeat it.
    Column("run_id", Text),
    Column("reason", Text),  # Why it was skipped.
    Column("error", LargeBinary),
    Index("schedule_firings_by_time", "schedule", "recorded", "time"),
    Index("schedule_firings_by_status", "status", "schedule", "time"),
)

Index(
    "runs_open_by_trigger",
    runs.c.trigger,
    runs.c.finished,
    sqlite_where=text('"trigger" IS NOT NULL AND finished IS NULL'),
)
