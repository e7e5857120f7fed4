"""Add triggers, callbacks, notifications, named tokens and the record of actions."""

import sqlalchemy as sa
from alembic import op

revision = "4"
down_revision = "3"


def upgrade() -> None:
    _add_triggers()
    _add_wake_times()
    _add_schedules()
    _add_deliveries()
    _add_callbacks()
    _add_notifications()
    _add_tokens()
    _add_actions()


def _add_wake_times() -> None:
    op.add_column("runs", sa.Column("wake_time", sa.Double()))
    has_no_batch = sa.text("batch IS NULL")
    columns = ["batch", "finished", "wake_time", "host"]
    op.create_index("runs_by_end", "runs", columns, sqlite_where=has_no_batch, postgresql_where=has_no_batch)


def _add_triggers() -> None:
    op.add_column("runs", sa.Column("trigger", sa.Text()))
    op.add_column("runs", sa.Column("triggered", sa.Double()))
    op.add_column("runs", sa.Column("context", sa.LargeBinary()))
    has_trigger = sa.text('"trigger" IS NOT NULL')
    op.create_index(
        "runs_by_trigger", "runs", ["trigger", "triggered"], sqlite_where=has_trigger, postgresql_where=has_trigger
    )
    op.create_table(
        "deployments",
        sa.Column("scope", sa.Text(), primary_key=True),
        sa.Column("flow", sa.Text(), primary_key=True),
        sa.Column("directory", sa.Text(), nullable=False),
        sa.Column("file", sa.Text(), nullable=False),
        sa.Column("snapshot", sa.Text(), nullable=False),
        sa.Column("updated", sa.Double(), nullable=False),
        sa.Column("error", sa.LargeBinary()),
    )


def _add_schedules() -> None:
    op.create_table(
        "schedules",
        sa.Column("key", sa.Text(), primary_key=True),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("definition", sa.LargeBinary(), nullable=False),
        sa.Column("cursor", sa.Double(), nullable=False),
        sa.Column("next_time", sa.Double()),
        sa.Column("paused", sa.Double()),
        sa.Column("pause_reason", sa.LargeBinary()),
        sa.Column("is_pause_unsent", sa.Boolean(), nullable=False),
        sa.Column("removed", sa.Double()),
        sa.Column("sync_error", sa.LargeBinary()),
    )
    op.create_table(
        "schedule_firings",
        sa.Column("schedule", sa.Text(), primary_key=True),
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("last_time", sa.Double(), nullable=False),
        sa.Column("count", sa.BigInteger(), nullable=False),
        sa.Column("recorded", sa.Double(), nullable=False),
        sa.Column("claimed", sa.Double()),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("run_id", sa.Text()),
        sa.Column("reason", sa.Text()),
        sa.Column("error", sa.LargeBinary()),
    )
    op.create_index("schedule_firings_by_time", "schedule_firings", ["schedule", "recorded", "time"])
    op.create_index("schedule_firings_by_status", "schedule_firings", ["status", "schedule", "time"])
    is_open = sa.text('"trigger" IS NOT NULL AND finished IS NULL')
    op.create_index(
        "runs_open_by_trigger", "runs", ["trigger", "finished"], sqlite_where=is_open, postgresql_where=is_open
    )


def _add_deliveries() -> None:
    op.create_table(
        "deliveries",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("flow", sa.Text(), nullable=False),
        sa.Column("trigger", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("received", sa.Double(), nullable=False),
        sa.Column("last_received", sa.Double(), nullable=False),
        sa.Column("duplicate_count", sa.BigInteger(), nullable=False),
        sa.Column("key", sa.Text()),
        sa.Column("run", sa.Text()),
        sa.Column("replay_of", sa.Text()),
        sa.Column("replayed_by", sa.Text()),
        sa.Column("event_id", sa.LargeBinary()),
        sa.Column("reason", sa.LargeBinary()),
        sa.Column("request", sa.LargeBinary()),
    )
    op.create_index("deliveries_by_time", "deliveries", ["received"])
    op.create_index("deliveries_by_status", "deliveries", ["status", "scope", "flow", "trigger", "received"])
    op.create_index("deliveries_by_run", "deliveries", ["run"])
    op.create_table(
        "delivery_keys",
        sa.Column("digest", sa.Text(), primary_key=True),
        sa.Column("delivery", sa.Text(), nullable=False),
    )


def _add_callbacks() -> None:
    op.create_table(
        "callbacks",
        sa.Column("run", sa.Text(), primary_key=True),
        sa.Column("path", sa.Text(), primary_key=True),
        sa.Column("created", sa.Double(), nullable=False),
        sa.Column("key", sa.Text()),
        sa.Column("secret", sa.LargeBinary()),
        sa.Column("request", sa.Text()),
        sa.Column("expires", sa.Double()),
        sa.Column("event", sa.LargeBinary()),
        sa.Column("is_late", sa.Boolean(), nullable=False),
    )
    op.create_index("callbacks_by_key", "callbacks", ["key"])
    op.create_table(
        "callback_recipients",
        sa.Column("run", sa.Text(), primary_key=True),
        sa.Column("key", sa.Text(), primary_key=True),
        sa.Column("path", sa.Text(), primary_key=True),
        sa.Column("idempotency_key", sa.Text(), nullable=False),
        sa.Column("is_completed", sa.Boolean(), nullable=False),
    )


def _add_notifications() -> None:
    op.create_table(
        "notifications",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("event", sa.Text(), nullable=False),
        sa.Column("flow", sa.Text(), nullable=False),
        sa.Column("snapshot", sa.Text(), nullable=False),
        sa.Column("subject_type", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("source_run", sa.Text()),
        sa.Column("path", sa.Text()),
        sa.Column("request", sa.Text()),
        sa.Column("epoch", sa.Integer()),
        sa.Column("topic", sa.Text()),
        sa.Column("sequence", sa.Integer()),
        sa.Column("route", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("created", sa.Double(), nullable=False),
        sa.Column("first_attempted", sa.Double()),
        sa.Column("due", sa.Double(), nullable=False),
        sa.Column("not_before", sa.Double(), nullable=False),
        sa.Column("finished", sa.Double()),
        sa.Column("error", sa.LargeBinary()),
        sa.Column("body", sa.LargeBinary(), nullable=False),
    )
    op.create_index("notifications_by_time", "notifications", ["created"])
    op.create_index("notifications_by_subject", "notifications", ["subject"])
    op.create_index("notifications_by_topic", "notifications", ["topic", "sequence"], unique=True)
    is_unfinished = sa.text("finished IS NULL")
    op.create_index(
        "notifications_unfinished",
        "notifications",
        ["route", "status", "due"],
        sqlite_where=is_unfinished,
        postgresql_where=is_unfinished,
    )


def _add_tokens() -> None:
    op.create_table(
        "tokens",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("flows", sa.Text()),
        sa.Column("directory", sa.Text()),
        sa.Column("created", sa.Double(), nullable=False),
        sa.Column("actor", sa.Text(), nullable=False),
    )
    op.create_index("tokens_by_digest", "tokens", ["digest"], unique=True)
    op.create_table(
        "pruned_thread_flows",
        sa.Column("thread", sa.Text(), primary_key=True),
        sa.Column("flow", sa.Text(), primary_key=True),
    )
    op.create_table(
        "flow_files",
        sa.Column("digest", sa.Text(), primary_key=True),
        sa.Column("directory", sa.Text(), primary_key=True),
        sa.Column("flow", sa.Text(), primary_key=True),
    )


def _add_actions() -> None:
    op.create_table(
        "actions",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("created", sa.Double(), nullable=False),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("flow", sa.Text()),
        sa.Column("run", sa.Text()),
        sa.Column("batch", sa.Text()),
        sa.Column("target", sa.Text()),
        sa.Column("key", sa.Text()),
        sa.Column("details", sa.LargeBinary()),
        sa.Column("confirmed", sa.Boolean(), nullable=False),
    )
    op.create_index("actions_by_time", "actions", ["created"])
    op.create_index("actions_by_run", "actions", ["run", "created"])
    op.create_index("actions_by_batch", "actions", ["batch", "created"])
