"""The complete state of a run, from which its coroutines can be restarted whenever no activity is in flight.

It is stored in the histories of runs in flight, so a field may be added with a default but never changed.
"""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from perdure_flow.contracts.ops import ToolResult
from perdure_flow.contracts.payloads import (
    ApprovalAnswer,
    DirectSignal,
    Failure,
    Packed,
    RunInfo,
    StepResult,
    ToolInvocation,
)
from perdure_flow.contracts.plan import PayloadModel


class NodeOutcome(PayloadModel):
    status: Literal["ran", "skipped", "diverted"] = "ran"
    """`diverted` means that the node failed and has an exception flow. Other nodes treat it as skipped."""
    value: Packed | None = None


class BodyState(PayloadModel):
    """The progress of a flow's nodes, or of one item or pass of a body."""

    outcomes: dict[str, NodeOutcome] = Field(default_factory=dict)
    frames: dict[str, NodeFrame] = Field(default_factory=dict)
    failure: Failure | None = None
    is_tolerated: bool = False
    """Whether this map item counts towards `max_failures`, so that its failure does not fail the map."""
    has_released_slot: bool = False
    """Whether this map item has waited for a person, and has not taken a slot again."""


class AttemptState(PayloadModel):
    """The progress of one attempt at a node."""

    memo: dict[str, StepResult] = Field(default_factory=dict)
    """The results of steps that must not run again after continue-as-new."""
    deadline: float | None = None
    count: int = 0
    """The number of map items started, loop passes made or model turns taken."""
    carry: Packed | None = None
    """A loop's state, or a model node's conversation so far."""
    bodies: dict[int, BodyState] = Field(default_factory=dict)
    """The items or passes in progress, by index."""
    failure: Failure | None = None
    redo: int = 0
    """The number of times that the current call has been resumed, or approved to run again."""
    candidate: int = 0
    """The index of the current model, among the node's model and its fallbacks."""
    calls: list[ToolInvocation | None] = Field(default_factory=list)
    """The tool calls of the last turn, with None for an invalid call."""
    frames: dict[int, NodeFrame] = Field(default_factory=dict)
    """The tool calls in progress, by index in `calls`."""
    results: dict[int, ToolResult] = Field(default_factory=dict)
    """The finished tool calls, by index in `calls`."""
    has_only_corrections: bool = False
    """Whether the model node has taken turns, all of which were invalid responses."""
    outage_failure: Failure | None = None
    """The current call's last failure, while it is retried during an outage."""
    retry_at: float = 0
    """The time of that call's next attempt."""
    is_reused: bool = False
    """Whether the last step's result is that of an earlier run."""
    tolerated_count: int = 0
    """The number of map items that count towards `max_failures`, including those that are still being undone."""
    failed_indexes: list[int] = Field(default_factory=list)
    """The map items whose failure has been recorded."""


class NodeFrame(PayloadModel):
    """The progress of a node that has started and not finished."""

    memo: dict[str, StepResult] = Field(default_factory=dict)
    """As `AttemptState.memo`, for the steps that all attempts share."""
    deadlines: dict[str, float] = Field(default_factory=dict)
    attempts: int = 0
    work: AttemptState = Field(default_factory=AttemptState)
    """The current attempt."""
    failure: Failure | None = None
    resume_count: int = 0
    """The number of times that the node's failure has paused the run, and the node has been retried."""
    resumed_seq: int = 0
    """See `StepInput.resumed_seq`. It is 0 again once the retried call has succeeded."""

    def iter_subtree(self) -> Iterator[NodeFrame]:
        """Yield this frame, and that of every node in progress inside it."""
        pending_frames = [self]
        while pending_frames:
            frame = pending_frames.pop()
            yield frame
            pending_frames += frame.work.frames.values()
            for body in frame.work.bodies.values():
                pending_frames += body.frames.values()


class UndoEntry(PayloadModel):
    """Everything that is needed to run the undo of one node."""

    path: str
    """The path of the node to undo."""
    ref: str
    names: dict[str, NodeOutcome]
    """The values that the undo's templates read."""
    frame: NodeFrame | None = None
    name: str = ""
    """The name under which the undo reads the node's outputs."""
    is_uncertain: bool = False
    """Whether the node's side effect may not have happened, so that a person decides whether the undo runs."""


class PausedStep(PayloadModel):
    """A step whose failure has paused its run."""

    failure: Failure
    snapshot: str
    """The flow with which it failed."""
    output: Packed | None = None
    """Set if a person has skipped the step."""


class PauseState(PayloadModel):
    """The causes of a run's pause, which are `reason`, `timeout_failure` and `failed_steps`, and its earlier pauses."""

    reason: str | None = None
    """Set if a person has paused the run."""
    timeout_failure: Failure | None = None
    """Set if a map, a loop or a subflow has reached its timeout."""
    failed_steps: dict[str, PausedStep] = Field(default_factory=dict)
    """By path. The flow's `outputs` have an empty path."""
    released_steps: dict[str, PausedStep] = Field(default_factory=dict)
    """The failed steps that a person has resumed or skipped, and that have not continued yet."""
    epoch: int = 0
    """The number of pauses that have ended."""
    early_skips: dict[str, Packed] = Field(default_factory=dict)
    """Outputs by path. After a reset, Temporal sends a `skip` again before its step has failed again."""
    is_paused: bool = False
    batch_pause: Literal["manual", "automatic"] | None = None
    """Set while the row's batch is paused. The store, not the run, then stops its calls."""
    needs_slot: bool = False
    """Whether the row has been resumed, and waits for a slot of its batch."""
    clock_stopped_at: float | None = None
    """Set while the run or its batch is paused."""
    stopped_seconds: float = 0
    """The duration of the pauses that have ended."""
    is_reported: bool = False
    """Whether the store may show the run as paused."""
    direct_signals: list[DirectSignal] = Field(default_factory=list)
    """Those that no `PauseUpdate` has included yet."""


class RunState(PayloadModel):
    flow: str = ""
    """The flow's name, which is only displayed in Temporal UI."""
    inputs: Packed = Field(default_factory=dict)
    info: RunInfo
    body: BodyState = Field(default_factory=BodyState)
    undo: list[UndoEntry] = Field(default_factory=list)
    requests: dict[str, ApprovalAnswer | None] = Field(default_factory=dict)
    """The approval requests in progress, by id, with None for an unanswered one."""
    has_turn: bool = False
    """Whether the run has acquired its thread's lock."""
    cancelled: bool = False
    failure: Failure | None = None
    seq: int = 0
    """The number of sequence numbers issued; see `activity_invoker.allocate_sequence_number`."""
    final_status: Literal["failed", "cancelled"] | None = None
    """The status that the run already has, if this workflow only runs its pending undos."""
    pause: PauseState = Field(default_factory=PauseState)
    has_finished_work: bool = False
    """Whether a model call or a side effect has finished."""
