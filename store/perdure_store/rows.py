"""The typed rows that repositories return.

Each field has the name of its column, which `schema` describes. Times are Unix timestamps. A `bytes` field is JSON as
it is stored; `Database.decode_json` decodes it.
"""

from dataclasses import dataclass, fields
from typing import Any

from sqlalchemy import ColumnElement, FromClause

OPEN_NODE_STATUSES = ("running", "waiting")
"""The statuses of a node, or of a run, that has not finished."""


def get_row_columns(row_class: type, *tables: FromClause) -> list[ColumnElement[Any]]:
    """Return the column for each field of `row_class`, in field order, from the first of `tables` that has it."""
    columns = {column.name: column for table in reversed(tables) for column in table.columns}
    return [columns[field.name] for field in fields(row_class)]


@dataclass(frozen=True)
class StoredExecution:
    """The columns that a run and a batch share."""

    id: str
    flow: str
    snapshot: str
    queue: str
    host: str | None
    cluster: str | None
    created: float
    restored: float | None


@dataclass(frozen=True)
class StoredRunSummary(StoredExecution):
    """A run without its inputs and outputs. The usage columns are null until it has finished."""

    status: str
    workflow: str
    thread: str | None
    batch: str | None
    row: int | None
    origin: str | None
    finished: float | None
    prompt_tokens: int | None
    completion_tokens: int | None
    cost: float | None
    unpriced: int | None
    error: bytes | None
    pause: bytes | None
    epoch: int | None
    trigger: str | None
    triggered: float | None


@dataclass(frozen=True)
class StoredRun(StoredRunSummary):
    inputs: bytes
    outputs: bytes | None


@dataclass(frozen=True, slots=True)
class StoredRunState:
    """The columns of a run that a step checks before each attempt."""

    status: str
    finished: float | None
    workflow: str
    host: str | None
    origin: str | None
    restored: float | None
    is_ending: bool
    """Whether the run is being cancelled or has failed, so that only its undos may start."""


@dataclass(frozen=True)
class StoredNode:
    run: str
    path: str
    type: str
    status: str
    rank: int
    attempts: int
    started: float
    finished: float | None
    output: bytes | None
    error: bytes | None


@dataclass(frozen=True)
class StoredNodeUsage:
    """The sums over the calls of one node."""

    path: str
    claims: int
    """The number of calls whose side effect may have started."""
    prompt_tokens: int
    completion_tokens: int
    cost: float
    unpriced: int


@dataclass(frozen=True)
class StoredCall:
    key: str
    prompt_tokens: int | None
    completion_tokens: int | None
    cost: float | None
    unpriced: int | None
    result: bytes | None
    errors: bytes | None
    detail: bytes | None


@dataclass(frozen=True)
class RecordedCall:
    """The columns of a call that determine whether a later run can reuse it."""

    key: str
    path: str
    result: bytes | None
    request_digest: str | None
    fingerprint: str | None
    idempotency_key: str | None
    is_claimed: bool


@dataclass
class ReusableStep:
    """The result of a node, or of one turn of a model node, in an earlier run."""

    path: str
    """The path without attempt numbers. That of a turn is the prefix of its tool calls, such as `agent[1:]`."""
    source: str
    """The id of the run that executed the step."""
    source_key: str
    """The step's path in that run, or the key of a turn's call."""
    status: str
    kind: str | None = None
    """Determines which steps invalidate this one when they run again. Nothing does if it is None."""
    request_digest: str | None = None
    snapshot: str | None = None
    """The digest of the flow for which the request is known to be unchanged, without rendering it."""
    output: bytes | None = None
    """A node's outputs, or the result of a turn's call."""
    error: bytes | None = None
    argument_edit: bytes | None = None
    """The `original` and `edited` arguments of a tool call that a person edited."""


@dataclass(frozen=True)
class UncertainCall:
    """An earlier call whose side effect, or the undo of that side effect, has an unknown outcome."""

    path: str
    run: str
    fingerprint: str
    idempotency_key: str
    is_uncertain: bool
    has_uncertain_undo: bool


@dataclass(frozen=True)
class StoredRequest:
    """A request for a person's approval or input."""

    run: str
    id: str
    path: str
    status: str
    created: float
    body: bytes
    answer: bytes | None


@dataclass(frozen=True)
class UndeliveredAnswer(StoredRequest):
    """An answered request, and the workflow that may not have received the answer."""

    workflow: str


@dataclass(frozen=True)
class StoredBudget:
    max_cost: float | None
    max_tokens: int | None
    prompt_tokens: int
    completion_tokens: int
    cost: float
    unpriced: int
    calls: int
    pause: bytes | None
    epoch: int


@dataclass(frozen=True)
class StoredBatch(StoredExecution, StoredBudget):
    """A batch and its budget."""

    digest: str
    total: int
    """The number of rows in the input table."""
    wanted: int
    """The number of rows to run."""
    loaded: int
    """The number of rows that are in the store."""
    concurrency: int
    layout: bytes


@dataclass(frozen=True)
class ChunkRun:
    """The run of a batch row that a chunk has claimed."""

    id: str
    snapshot: str
    inputs: bytes
    created: float
    finished: float | None
    retries: int


@dataclass(frozen=True)
class StoredRowResult:
    """A batch row's cells, and the state of its current run."""

    cells: bytes
    status: str
    outputs: bytes | None
    error: bytes | None
    pause: bytes | None


@dataclass(frozen=True)
class StoredExchange:
    """The messages that one node added to a turn of a thread: a row of the `turns` table."""

    thread: str
    run: str
    path: str
    saved: float
    position: int | None
    messages: bytes


@dataclass(frozen=True)
class StoredHttpRequest:
    id: str
    fingerprint: str
    target: str
    expires: float
