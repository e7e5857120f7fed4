"""The table of notifications to send."""

from sqlalchemy import Column, Double, Index, Integer, LargeBinary, Table, Text, text

from perdure_store.schema.base import metadata

# One event for one receiver. It has no column `run`, because an undelivered notification outlives a pruned run.
notifications = Table(
    "notifications",
    metadata,
    Column("id", Text, primary_key=True),  # Derived from the event and the receiver, so a repeated write is ignored.
    Column("event", Text, nullable=False),
    Column("flow", Text, nullable=False),
    Column("snapshot", Text, nullable=False),
    Column("subject_type", Text, nullable=False),  # run, batch or trigger
    Column("subject", Text, nullable=False),  # The id of the run or the batch, or the name of the trigger.
    Column("source_run", Text),  # The run or row in which the event happened, with its `path`, `request` or `epoch`.
    Column("path", Text),
    Column("request", Text),
    Column("epoch", Integer),
    Column("topic", Text),  # Shared by the events that one notification stands for, such as a map's requests.
    Column("sequence", Integer),  # Its number in the topic.
    Column("route", Text, nullable=False),  # A digest of the receiver, and of the environment that has its URL.
    Column("status", Text, nullable=False),  # held (until its batch finishes), pending, delivered, failed or obsolete
    Column("attempts", Integer, nullable=False),
    Column("created", Double, nullable=False),
    Column("first_attempted", Double),
    Column("due", Double, nullable=False),
    Column("not_before", Double, nullable=False),  # The end of an attempt's lease, or of the receiver's Retry-After.
    Column("finished", Double),
    Column("error", LargeBinary),
    Column("body", LargeBinary, nullable=False),
    Index("notifications_by_time", "created"),
    Index("notifications_by_subject", "subject"),
    Index("notifications_by_topic", "topic", "sequence", unique=True),
    # It is partial on PostgreSQL too.
    Index("notifications_unfinished", "route", "status", "due", sqlite_where=text("finished IS NULL")),
)
