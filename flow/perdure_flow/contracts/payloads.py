"""The names, arguments and results of activities.

These are stored in the histories of runs in flight, so a field may be added with a default but never changed.
"""

from typing import Any, Literal

from perdure_flow.contracts.plan import PayloadModel, Plan

Packed = dict[str, Any]
"""An object's fields. A small field is inline, and a large one is `"@field": digest`, a reference to a stored blob.

A value that is not an object of named fields has the single field `=`. Next to it, `#` selects a stored list's item.
"""
PackedValues = dict[str, Packed | None]
"""The values that templates read, by name. A skipped node's value is None."""
VALUE_KEY = "="
STORED_VALUE_KEY = f"@{VALUE_KEY}"
ITEM_INDEX_KEY = "#"

MAX_INLINE_PAYLOAD_BYTES = 16_384
"""A larger payload is passed through the store."""

RECORD_ACTIVITY = "record"
FINISH_ACTIVITY = "finish"
FINISH_ROWS_ACTIVITY = "finish_rows"
THREAD_LOCK_ACTIVITY = "take_turn"
CLAIM_ROWS_ACTIVITY = "claim_rows"
LOAD_ROWS_ACTIVITY = "load_rows"
DROP_ROWS_ACTIVITY = "drop_rows"

DEFAULT_PAUSE_REASON = "a person paused it"

RUN_ENDED = "run_ended"
"""The error type with which an activity reports that its run is already finished in the store."""
RUN_CANCELLED = "run_cancelled"
"""The error type with which an activity reports that the store has a cancellation of its run."""


def has_named_fields(value: Packed) -> bool:
    """Return whether `value` is packed field by field, as opposed to under `VALUE_KEY`."""
    return VALUE_KEY not in value and STORED_VALUE_KEY not in value


def select_fields(value: Packed | None, fields: list[str] | None) -> Packed | None:
    """Return `value` with only `fields`, or unchanged if `fields` is None or `value` has no named fields."""
    if value is None or fields is None or not has_named_fields(value):
        return value
    return {key: value[key] for field in fields for key in (field, f"@{field}") if key in value}


def get_activity_type(name: str) -> str:
    return f"perdure.{name}"


class OutageState(PayloadModel):
    """The retries of one call during an outage. The activity updates it, and the workflow passes it back."""

    failure_count: int = 0
    elapsed_seconds: float = 0
    """The time spent in attempts and between them, which excludes any time without a worker."""
    delay_seconds: float = 0
    """The time to wait before the next attempt."""
    first_failed_at: float = 0
    isolated_count: int = 0
    """The number of consecutive failures at which other requests to the provider succeeded."""


class RecoveryInput(PayloadModel):
    """What only the workflow knows about whether a provider's failure is waited out, pauses the run or fails a step."""

    handled_types: list[str] = []
    """The error types for which the nearest `on_error` is not `pause`."""
    is_first_work: bool = False
    """Whether the run has finished no model call or side effect."""
    outage: OutageState | None = None


class Failure(PayloadModel):
    type: str
    message: str
    attempts: int = 1
    node: str | None = None
    """The path of the node in which the failure originated."""
    curable: bool = False
    """Whether the failure is retryable."""
    fallback: bool = False
    """Whether the node has a fallback model that it has not tried."""
    pauses: bool = False
    """Whether the failure pauses its run, whatever the policies of the enclosing nodes."""
    assumes_first_work: bool = False
    """Whether the failure is final only because the run had finished no work when the step was scheduled."""
    outage: OutageState | None = None
    """Set if the failure is not final, and the workflow must wait and make the call again."""

    def to_node_error(self, path: str) -> dict[str, Any]:
        """Return the `error` output of the node at `path`. A failure from another node is prefixed with its path."""
        message = self.message if self.node in (None, path) else f"{self.node}: {self.message}"
        return {"type": self.type, "message": message, "attempts": self.attempts}

    def to_run_error(self) -> dict[str, Any]:
        return {**self.to_node_error(self.node or ""), "node": self.node}


class RunInfo(PayloadModel):
    id: str
    snapshot: str
    """The digest of the flow's snapshot in the store."""
    thread: str | None = None
    batch: str | None = None
    retry: int = 0
    """The number of times that this row of a batch has been restarted."""
    budgeted: bool = False
    """Whether the run has `max_cost` or `max_tokens`."""
    nonce: str = ""
    """Distinguishes the idempotency keys of runs that have had the same id."""
    is_reset: bool = False
    """Whether the workflow was reset in Temporal, so that the store may be ahead of it."""
    has_origin: bool = False
    """Whether the run can reuse the work of an earlier run: it is a rerun, or a retry of a batch's row."""


class ChunkRef(PayloadModel):
    """A batch's id, and the workflow id of one of its chunks."""

    batch: str
    chunk: str


class Grouping(PayloadModel):
    """How a chunk batches its messages. The settings are loaded with the rows, so that a replay uses the same ones."""

    gap_seconds: float = 0
    """The minimum interval between groups of completed rows, unless a group is full or is the last."""
    most_bytes: int = MAX_INLINE_PAYLOAD_BYTES
    """The maximum size of a group of completed rows."""
    lots: int = 10
    """The number of groups in which the chunk releases its slots."""


class StepInput(PayloadModel):
    path: str
    """The node's path in the run, such as `each[3].fetch`."""
    op: str = "run"
    """The name of the operation to perform on the node; see `ops`."""
    values: PackedValues = {}
    extra: dict[str, Any] = {}
    """The op's arguments. Read them with `Op.get_extra`."""
    ref: str
    run: RunInfo
    turn: str = ""
    """Distinguishes the calls of one node."""
    redo: int = 0
    """The number of times that this call has been resumed, or approved to run again."""
    edits: Packed | None = None
    """The fields of the node that a person changed when approving it."""
    attempts: int = 0
    """The number of attempts that the node used before this call."""
    seq: int = 0
    """A sequence number that increases through the run, so that a late write never replaces a newer one."""
    undo: dict[str, Any] | None = None
    """The node's serialized `UndoEntry`, which is saved in the store."""
    recovery: RecoveryInput | None = None
    """None if a written `on_error` handles every failure of the step."""
    resumed_seq: int = 0
    """The sequence number at which the node was last resumed. A failure that was recorded earlier is discarded."""

    @property
    def key(self) -> str:
        """The key of this call's record, which is unique within the run."""
        return f"{self.path}#{self.turn}" if self.turn else self.path


class StepResult(PayloadModel):
    output: Packed = {}
    control: dict[str, Any] | None = None
    """Instructions for the workflow, or None if the node has finished. Read them with `ControlSchema.get_control`."""
    ask: dict[str, Any] | None = None
    """Set if the step did nothing, because a person must decide whether it continues. Read it with `get_question`."""
    is_reused: bool = False
    """Whether the result is that of an earlier run, so that this run does not undo it."""


class ToolInvocation(PayloadModel):
    """A tool call that the workflow must execute."""

    name: str
    ref: str
    values: dict[str, Packed]
    """`args` and `tool`, and also `parameters` if the call needs approval."""
    approve: bool = False


class ApprovalAnswer(PayloadModel):
    approved: bool
    comment: str | None = None
    arguments: dict[str, Any] | None = None
    data: Any = None
    expired: bool = False


class ResumeRequest(PayloadModel):
    """The argument of the `resume` signal."""

    epochs: dict[str, int] | None = None
    """The next epoch of each run to resume, by id, so that a repeated signal has no effect. None resumes every run."""
    snapshot: str | None = None
    plan: Plan | None = None
    """With `snapshot`, the edited flow with which all the workflow's runs continue."""


class NodeStatusUpdate(PayloadModel):
    path: str
    type: str
    status: Literal["skipped", "failed", "running"]
    error: dict[str, Any] | None = None


class DirectSignal(PayloadModel):
    name: Literal["pause", "resume"]
    epoch: int
    """The epoch of the pause that it began or ended."""


class PauseUpdate(PayloadModel):
    """Whether a run is paused, and why."""

    is_paused: bool
    epoch: int
    """The number of times that the run has been resumed."""
    reason: str | None = None
    """Set if a person paused the run."""
    failure: Failure | None = None
    """The first failure of those that pause the run."""
    paths: list[str] = []
    """The paths of the failed steps. The flow's `outputs` have an empty path."""
    direct_signals: list[DirectSignal] = []
    """The signals since the last update that no Perdure client sent, and that therefore have no recorded actor yet."""


class RecordInput(PayloadModel):
    """Decisions that the workflow made without a step, and that must be written to the store."""

    nodes: list[NodeStatusUpdate] = []
    stop: list[str] = []
    """The keys of the calls to cancel."""
    sweep: str | None = None
    """The path under which every running or waiting node is marked as cancelled; empty for the whole run."""
    waiting: bool | None = None
    pause: PauseUpdate | None = None
    failure: Failure | None = None
    """The failure for which the run is about to be undone."""
    run: RunInfo
    seq: int = 0


class FinishInput(PayloadModel):
    status: Literal["completed", "failed", "cancelled"]
    values: PackedValues = {}
    failure: Failure | None = None
    run: RunInfo
    last_undo: str | None = None
    """The path of the first pending undo that the previous `finish` returned."""


class FinishRowsInput(PayloadModel):
    rows: list[FinishInput]
