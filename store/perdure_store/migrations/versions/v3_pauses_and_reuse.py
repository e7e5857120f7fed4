"""Record why a run is paused, what a rerun can reuse, and what `retry` has done."""

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.add_column("runs", sa.Column("pause", sa.LargeBinary()))
    op.add_column("runs", sa.Column("epoch", sa.Integer()))
    has_origin = sa.text("origin IS NOT NULL")
    op.create_index("runs_by_origin", "runs", ["origin"], sqlite_where=has_origin, postgresql_where=has_origin)
    op.add_column("calls", sa.Column("request_digest", sa.Text()))
    op.create_table(
        "reusable_steps",
        sa.Column("run", sa.Text(), primary_key=True),
        sa.Column("path", sa.Text().with_variant(sa.Text(collation="C"), "postgresql"), primary_key=True),
        sa.Column("pattern", sa.Text().with_variant(sa.Text(collation="C"), "postgresql"), nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("source_key", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text()),
        sa.Column("request_digest", sa.Text()),
        sa.Column("snapshot", sa.Text()),
        sa.Column("output", sa.LargeBinary()),
        sa.Column("error", sa.LargeBinary()),
        sa.Column("argument_edit", sa.LargeBinary()),
    )
    has_kind = sa.text("kind IS NOT NULL")
    op.create_index("reusable_steps_by_kind", "reusable_steps", ["run", "kind", "path"], sqlite_where=has_kind)
    op.create_index("reusable_steps_by_source", "reusable_steps", ["source"])
    op.create_table(
        "retry_marks",
        sa.Column("run", sa.Text(), primary_key=True),
        sa.Column("kind", sa.Text(), nullable=False),
    )
