"""Record the cluster of each run, the identity of side effects, undos, and retryable HTTP requests."""

import sqlalchemy as sa
from alembic import op

from perdure_flow.contracts.node_paths import get_effect_identity

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("runs", sa.Column("cluster", sa.Text()))
    op.add_column("batches", sa.Column("cluster", sa.Text()))
    op.add_column("runs", sa.Column("restored", sa.Double()))
    op.add_column("batches", sa.Column("restored", sa.Double()))
    op.add_column("runs", sa.Column("secrets", sa.LargeBinary()))
    op.add_column("batch_rows", sa.Column("secrets", sa.LargeBinary()))
    for name in ("effect", "fingerprint", "idempotency_key"):
        op.add_column("calls", sa.Column(name, sa.Text()))
    _identify_effects()
    for name in ("effect", "fingerprint"):
        op.create_index(f"calls_by_{name}", "calls", ["run", name], sqlite_where=sa.text("effect IS NOT NULL"))
    op.create_table(
        "undos",
        sa.Column("run", sa.Text(), primary_key=True),
        sa.Column("path", sa.Text().with_variant(sa.Text(collation="C"), "postgresql"), primary_key=True),
        sa.Column("rank", sa.BigInteger(), nullable=False),
        sa.Column("body", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "served_snapshots",
        sa.Column("folder", sa.Text(), primary_key=True),
        sa.Column("digest", sa.Text(), primary_key=True),
        sa.Column("file", sa.Text()),
        sa.Column("flow", sa.Text()),
    )
    op.create_table(
        "http_requests",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("fingerprint", sa.Text(), nullable=False),
        sa.Column("target", sa.Text(), nullable=False),
        sa.Column("retry_count", sa.Integer(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("expires", sa.Double(), nullable=False),
    )
    op.create_index("http_requests_by_fingerprint", "http_requests", ["fingerprint"])
    op.create_index("http_requests_by_expiry", "http_requests", ["expires"])


def _identify_effects() -> None:
    connection = op.get_bind()
    connection.execute(sa.text("UPDATE calls SET effect = path WHERE claims > 0"))
    nested = sa.text("""SELECT run, "key", path FROM calls WHERE claims > 0 AND (path LIKE '%~%' OR path LIKE '%:%')""")
    rows = [
        {"run": run, "key": key, "effect": get_effect_identity(path)} for run, key, path in connection.execute(nested)
    ]
    if rows:
        connection.execute(sa.text('UPDATE calls SET effect = :effect WHERE run = :run AND "key" = :key'), rows)
