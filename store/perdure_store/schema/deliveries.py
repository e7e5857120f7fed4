"""The tables of received webhooks."""

from sqlalchemy import BigInteger, Column, Double, Index, LargeBinary, Table, Text

from perdure_store.schema.base import metadata

deliveries = Table(
    "deliveries",
    metadata,
    Column("id", Text, primary_key=True),
    Column("scope", Text, nullable=False),
    Column("flow", Text, nullable=False),
    Column("trigger", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("received", Double, nullable=False),
    Column("last_received", Double, nullable=False),  # The time of its latest duplicate.
    Column("duplicate_count", BigInteger, nullable=False),
    Column("key", Text),  # Its digest in `delivery_keys`.
    Column("run", Text),  # Committed with the run's row. The delivery stays pending until the workflow has started.
    Column("replay_of", Text),
    Column("replayed_by", Text),
    Column("event_id", LargeBinary),
    Column("reason", LargeBinary),
    Column("request", LargeBinary),  # The `headers`, the `query`, and the digest of the blob that is the `body`.
    Index("deliveries_by_time", "received"),
    Index("deliveries_by_status", "status", "scope", "flow", "trigger", "received"),
    Index("deliveries_by_run", "run"),
)

# The delivery that first had each event id. The key of one that started a run is never pruned.
delivery_keys = Table(
    "delivery_keys",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("delivery", Text, nullable=False),
)
