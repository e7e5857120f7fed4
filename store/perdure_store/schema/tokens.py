"""The tables of named tokens."""

from sqlalchemy import Column, Double, Index, Table, Text

from perdure_store.schema.base import metadata

tokens = Table(
    "tokens",
    metadata,
    Column("name", Text, primary_key=True),
    Column("digest", Text, nullable=False),  # The SHA-256 of the secret.
    Column("role", Text, nullable=False),
    Column("flows", Text),  # A JSON array of flow names; null for all flows.
    Column("directory", Text),  # The path of a served directory; null for all.
    Column("created", Double, nullable=False),
    Column("actor", Text, nullable=False),  # Who created it.
    Index("tokens_by_digest", "digest", unique=True),
)

# The flows of a thread's pruned runs, whose turns the thread still has.
pruned_thread_flows = Table(
    "pruned_thread_flows",
    metadata,
    Column("thread", Text, primary_key=True),
    Column("flow", Text, primary_key=True),
)

# The files that tokens limited to `flow` may read: their uploads, and those already found in the flow's runs.
flow_files = Table(
    "flow_files",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("directory", Text, primary_key=True),  # The key of a served directory.
    Column("flow", Text, primary_key=True),
)
