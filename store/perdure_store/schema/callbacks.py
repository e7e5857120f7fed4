"""The tables of callback URLs and their events."""

from sqlalchemy import Boolean, Column, Double, Index, LargeBinary, Table, Text

from perdure_store.schema.base import metadata

# One row for each execution of a `wait` node. It is created by the first of: a template that reads the node's URL, an
# early event, and the node itself.
callbacks = Table(
    "callbacks",
    metadata,
    Column("run", Text, primary_key=True),
    Column("path", Text, primary_key=True),
    Column("created", Double, nullable=False),
    Column("key", Text),  # The first half of the URL's token, which reruns share. Null if no template has read it.
    Column("secret", LargeBinary),  # The second half, which changes when the URL is replaced.
    Column("request", Text),  # The id of the node's latest request.
    Column("expires", Double),  # The deadline of that request.
    Column("event", LargeBinary),  # The first event, packed as the field `data`.
    Column("is_late", Boolean, nullable=False),  # Whether `event` was refused, and is kept for a resume or a rerun.
    Index("callbacks_by_key", "key"),
)

# The side effects whose requests have contained the present URL of a callback.
callback_recipients = Table(
    "callback_recipients",
    metadata,
    Column("run", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("path", Text, primary_key=True),  # Relative to the body that contains the wait, without attempt numbers.
    Column("idempotency_key", Text, nullable=False),
    Column("is_completed", Boolean, nullable=False),
)
