"""The tables of runs, batches, threads, prompts, rate limits and the HTTP server."""

from sqlalchemy import BigInteger, Column, Double, Index, Integer, LargeBinary, Table, Text, text

from perdure_store.schema.base import Serial, metadata

UNFINISHED_ROW_STATUSES = ("pending", "running")
# Paths are searched by range, which needs them in byte order.
_Path = Text().with_variant(Text(collation="C"), "postgresql")


def _create_usage_columns() -> list[Column[int] | Column[float]]:
    return [
        Column("prompt_tokens", BigInteger),
        Column("completion_tokens", BigInteger),
        Column("cost", Double),
        Column("unpriced", Integer),  # The number of calls with an unknown price, which `cost` excludes.
    ]


snapshots = Table(
    "snapshots",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("body", LargeBinary, nullable=False),
    Column("touched", Double, nullable=False),  # The time of the last write.
)

blobs = Table(
    "blobs",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("kind", Text, nullable=False),  # value, file, or payload (referenced only by Temporal's history)
    Column("touched", Double, nullable=False),
    Column("body", LargeBinary, nullable=False),
)

runs = Table(
    "runs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("flow", Text, nullable=False),
    Column("snapshot", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("workflow", Text, nullable=False),
    Column("queue", Text, nullable=False),
    Column("host", Text),  # The process that executes the run; null on a shared task queue.
    Column("thread", Text),
    Column("batch", Text),
    Column("row", Integer),
    Column("origin", Text),  # The run that this one is a rerun of.
    Column("created", Double, nullable=False),
    Column("finished", Double),
    *_create_usage_columns(),
    Column("inputs", LargeBinary, nullable=False),
    Column("outputs", LargeBinary),
    Column("error", LargeBinary),
    Column("cluster", Text),  # The Temporal namespace of its workflow: the id, a space, and a description.
    Column("restored", Double),  # The time of the backup that it came from, until a person approves its side effects.
    Column("secrets", LargeBinary),  # The values of its secret inputs, encrypted.
    Column("pause", LargeBinary),  # While it is paused: the `reason` of a person, and the `paths` of its failed steps.
    Column("epoch", Integer),  # The number of times that it has been resumed from a pause; null for 0.
    Column("trigger", Text),  # The key of the trigger that started it or its origin.
    Column("triggered", Double),  # The scheduled time, or when the webhook was received.
    Column("context", LargeBinary),  # A `RunContext`.
    Column("wake_time", Double),  # When a run whose host is dead needs a worker; see `TakeoverRepository`.
    Index("runs_by_time", "batch", "created"),
    Index("runs_by_workflow", "workflow", sqlite_where=text("batch IS NOT NULL")),
    # These are partial on PostgreSQL too. Declaring that here would import the dialect for every command.
    Index("runs_unfinished", "batch", sqlite_where=text("finished IS NULL")),
    Index("runs_by_end", "batch", "finished", "wake_time", "host", sqlite_where=text("batch IS NULL")),
    Index("runs_by_origin", "origin", sqlite_where=text("origin IS NOT NULL")),
    Index("runs_by_trigger", "trigger", "triggered", sqlite_where=text('"trigger" IS NOT NULL')),
    Index("runs_by_thread", "thread", sqlite_where=text("thread IS NOT NULL")),
)

nodes = Table(
    "nodes",
    metadata,
    Column("run", Text, primary_key=True),
    Column("path", _Path, primary_key=True),
    Column("type", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("rank", BigInteger, nullable=False),  # A write of lower rank is stale.
    Column("attempts", Integer, nullable=False),
    Column("started", Double, nullable=False),
    Column("finished", Double),
    Column("output", LargeBinary),
    Column("error", LargeBinary),
)

calls = Table(
    "calls",
    metadata,
    Column("run", Text, primary_key=True),
    Column("key", _Path, primary_key=True),
    Column("path", _Path, nullable=False),
    Column("rank", BigInteger, nullable=False),
    Column("failures", Integer, nullable=False),
    Column("restarts", Integer, nullable=False),
    Column("claims", Integer, nullable=False),  # Starts of the side effect that are not known to have failed.
    Column("claimant", Text),
    *_create_usage_columns(),
    Column("result", LargeBinary),
    Column("errors", LargeBinary),
    Column("detail", LargeBinary),
    Column("effect", Text),  # Identifies a side effect across attempts and reruns; see `get_effect_identity`.
    Column("fingerprint", Text),  # A digest of everything that the request is rendered from.
    Column("idempotency_key", Text),
    Column("request_digest", Text),  # A digest of the rendered request, by which a rerun reuses the result.
    Index("calls_by_fingerprint", "run", "fingerprint", sqlite_where=text("effect IS NOT NULL")),
    Index("calls_by_effect", "run", "effect", sqlite_where=text("effect IS NOT NULL")),
)

# The input of each started step's undo, so that the undo can run even if the workflow is lost.
undos = Table(
    "undos",
    metadata,
    Column("run", Text, primary_key=True),
    Column("path", _Path, primary_key=True),
    Column("rank", BigInteger, nullable=False),
    Column("body", LargeBinary, nullable=False),
)

# The results of earlier runs that a run may reuse. `ReusableStep` describes the columns.
reusable_steps = Table(
    "reusable_steps",
    metadata,
    Column("run", Text, primary_key=True),
    Column("path", _Path, primary_key=True),
    Column("pattern", _Path, nullable=False),  # The path without its indexes.
    Column("source", Text, nullable=False),
    Column("source_key", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("kind", Text),
    Column("request_digest", Text),
    Column("snapshot", Text),
    Column("output", LargeBinary),
    Column("error", LargeBinary),
    Column("argument_edit", LargeBinary),
    Index("reusable_steps_by_kind", "run", "kind", "path", sqlite_where=text("kind IS NOT NULL")),
    Index("reusable_steps_by_source", "source"),
)

# What `retry` must remember about a run or batch.
retry_marks = Table(
    "retry_marks",
    metadata,
    Column("run", Text, primary_key=True),  # The id of a run or a batch.
    Column("kind", Text, nullable=False),  # resumed (by `retry`), or superseded (its rerun has been pruned)
)

# Requests for a person's approval or input.
requests = Table(
    "requests",
    metadata,
    Column("run", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("path", _Path, nullable=False),
    Column("status", Text, nullable=False),  # open, answered (not yet delivered to the workflow) or closed
    Column("created", Double, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Column("answer", LargeBinary),
    Index("requests_by_status", "status"),
)

# The keys of the calls that a workflow has cancelled.
stops = Table("stops", metadata, Column("run", Text, primary_key=True), Column("key", Text, primary_key=True))

events = Table(
    "events",
    metadata,
    Column("id", Serial, primary_key=True, autoincrement=True),
    Column("run", Text, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Index("events_by_run", "run", "id"),
    sqlite_autoincrement=True,
)

threads = Table(
    "threads",
    metadata,
    Column("id", Text, primary_key=True),
    Column("holder", Text),  # The run that last acquired the thread's lock.
)

turns = Table(
    "turns",
    metadata,
    Column("thread", Text, primary_key=True),
    Column("run", Text, primary_key=True),
    Column("path", _Path, primary_key=True),
    Column("saved", Double, nullable=False),
    Column("position", Integer),  # Null while the run is in progress; negative if it failed or was rerun.
    Column("messages", LargeBinary, nullable=False),
)

batches = Table(
    "batches",
    metadata,
    Column("id", Text, primary_key=True),
    Column("flow", Text, nullable=False),
    Column("snapshot", Text, nullable=False),
    Column("digest", Text, nullable=False),  # The digest of the input table's cells.
    Column("total", Integer, nullable=False),
    Column("wanted", Integer, nullable=False),  # The number of rows to run, which a limit makes less than `total`.
    Column("loaded", Integer, nullable=False),
    Column("concurrency", Integer, nullable=False),
    Column("queue", Text, nullable=False),
    Column("host", Text),
    Column("created", Double, nullable=False),
    Column("layout", LargeBinary, nullable=False),  # The input table's layout, for writing the results file.
    Column("cluster", Text),
    Column("restored", Double),
)

batch_rows = Table(
    "batch_rows",
    metadata,
    Column("batch", Text, primary_key=True),
    Column("row", Integer, primary_key=True),
    Column("status", Text, nullable=False),  # pending, running, completed, failed or cancelled
    Column("retries", Integer, nullable=False),
    Column("inputs", LargeBinary),  # Null if the row's cells are invalid.
    Column("cells", LargeBinary, nullable=False),
    Column("secrets", LargeBinary),
    Index("batch_rows_by_status", "batch", "status", "row"),
)

budgets = Table(
    "budgets",
    metadata,
    Column("scope", Text, primary_key=True),  # The id of a run or a batch.
    Column("max_cost", Double),
    Column("max_tokens", BigInteger),
    *_create_usage_columns(),
    Column("calls", BigInteger, nullable=False),
    Column("pause", LargeBinary),  # The reason why a batch's calls are paused.
    Column("epoch", Integer, nullable=False),  # The number of times that it has been unpaused.
)

# The names of the encryption keys that the store has been written with.
keys = Table("keys", metadata, Column("name", Text, primary_key=True), Column("adopted", Double, nullable=False))

prompt_versions = Table(
    "prompt_versions",
    metadata,
    Column("flow", Text, primary_key=True),
    Column("prompt", Text, primary_key=True),  # Such as `each.draft.system`.
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("created", Double, nullable=False),
    Column("body", LargeBinary, nullable=False),
)

prompt_templates = Table(
    "prompt_templates",
    metadata,
    Column("name", Text, primary_key=True),
    Column("body", LargeBinary, nullable=False),
)

# The last heartbeat of each worker on a shared task queue.
workers = Table(
    "workers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("queue", Text, nullable=False),
    Column("seen", Double, nullable=False),
)

# The state of each rate limit.
gates = Table(
    "gates",
    metadata,
    Column("name", Text, primary_key=True),
    Column("requests_at", Double, nullable=False),  # The earliest start of the next call, by the request rate.
    Column("tokens_at", Double, nullable=False),  # The same, by the token rate.
    Column("round", BigInteger, nullable=False),
)

# The last heartbeat of each rate limiter client.
pacers = Table("pacers", metadata, Column("id", Text, primary_key=True), Column("seen", Double, nullable=False))

# The rate-limited calls that are waiting or in progress.
tickets = Table(
    "tickets",
    metadata,
    Column("id", Text, primary_key=True),
    Column("pacer", Text, nullable=False),
    Column("lane", Text, nullable=False),
    Column("owner", Text, nullable=False),  # A run or batch. Each has one ticket per round, so none starves the others.
    Column("round", BigInteger, nullable=False),
    Column("tokens", BigInteger, nullable=False),
    Column("start", Double),
    Index("tickets_by_lane", "lane", "start", "round"),
)

# The served directory that a thread was used from. Its runs record that too, but a thread outlives them.
served_threads = Table(
    "served_threads",
    metadata,
    Column("thread", Text, primary_key=True),
    Column("folder", Text, nullable=False),  # The key of a directory that an HTTP server serves.
)

# An index of snapshots by source file. `file` and `flow` are null if that file is in another directory.
served_snapshots = Table(
    "served_snapshots",
    metadata,
    Column("folder", Text, primary_key=True),
    Column("digest", Text, primary_key=True),
    Column("file", Text),
    Column("flow", Text),
)

# POST requests that a client may retry. `target` is the id of what the first attempt started or answered.
http_requests = Table(
    "http_requests",
    metadata,
    Column("id", Text, primary_key=True),
    Column("fingerprint", Text, nullable=False),
    Column("target", Text, nullable=False),
    Column("retry_count", Integer, nullable=False),
    Column("status", Text, nullable=False),  # keyed (by an Idempotency-Key), open, responded or interrupted
    Column("expires", Double, nullable=False),
    Index("http_requests_by_fingerprint", "fingerprint"),
    Index("http_requests_by_expiry", "expires"),
)
