"""The table of served flows that have triggers."""

from sqlalchemy import Column, Double, LargeBinary, Table, Text

from perdure_store.schema.base import metadata

# The last valid version of each served flow that has triggers.
deployments = Table(
    "deployments",
    metadata,
    Column("scope", Text, primary_key=True),  # The shared task queue, or else the key of the served directory.
    Column("flow", Text, primary_key=True),
    Column("directory", Text, nullable=False),
    Column("file", Text, nullable=False),
    Column("snapshot", Text, nullable=False),
    Column("updated", Double, nullable=False),  # When `snapshot` last changed.
    Column("error", LargeBinary),  # Why the present file cannot replace `snapshot`.
)
