"""The table of the record of who did what."""

from sqlalchemy import Boolean, Column, Double, Index, LargeBinary, Table, Text

from perdure_store.schema.base import metadata

actions = Table(
    "actions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("created", Double, nullable=False),
    Column("actor", Text, nullable=False),  # Such as token:ci, user:root or temporal.
    Column("kind", Text, nullable=False),
    Column("flow", Text),
    Column("run", Text),
    Column("batch", Text),  # An action on one row has both `run` and `batch`.
    Column("target", Text),
    Column("key", Text),  # Identifies the change within its run or batch, such as the answer to one request.
    Column("details", LargeBinary),
    Column("confirmed", Boolean, nullable=False),  # False until a change outside this transaction has succeeded.
    Index("actions_by_time", "created"),
    Index("actions_by_run", "run", "created"),
    Index("actions_by_batch", "batch", "created"),
)
