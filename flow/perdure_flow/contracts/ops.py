"""The ops of steps, and the types of `StepInput.extra`, `StepResult.control` and `StepResult.ask`.

An op is one operation that a workflow asks a node's runner to perform. The workflow and the runner both go through
the same `Op` constant, so mypy checks the keys on both sides, and nothing is validated at run time.

Op names and keys are stored in the histories of runs in flight, so an optional key may be added but none may change.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict, cast

from perdure_flow.contracts.payloads import Grouping, Packed, RunInfo, StepInput, StepResult
from perdure_flow.contracts.plan import Plan


class OpCall(NamedTuple):
    """The `op` and `extra` of a `StepInput`."""

    op_name: str
    extra: dict[str, Any]


class ControlSchema[ControlT: Mapping[str, object]]:
    """Writes and reads `StepResult.control` as a `ControlT`."""

    def create_result(self, control: ControlT, output: Packed | None = None) -> StepResult:
        return StepResult(output=output or {}, control=cast("dict[str, Any]", control))

    def get_control(self, result: StepResult) -> ControlT:
        """Return the control of `result`, or an empty dict if it has none."""
        return cast("ControlT", result.control or {})


class Op[ExtraT: Mapping[str, object], ControlT: Mapping[str, object]](ControlSchema[ControlT]):
    """An op's stored name, with the types of its arguments and of its result's control."""

    def __init__(self, name: str) -> None:
        self.name = name

    def create_call(self, extra: ExtraT) -> OpCall:
        return OpCall(self.name, cast("dict[str, Any]", extra))

    def get_extra(self, step_input: StepInput) -> ExtraT:
        return cast("ExtraT", step_input.extra)


class NoFields(TypedDict):
    """The type of an `extra` or a `control` that has no keys."""


# Ops of every node


class RecoverExtra(TypedDict):
    error: dict[str, Any]
    """The node's `error` output."""


class SkipExtra(TypedDict):
    output: Packed
    """The outputs that a person gave."""
    error: dict[str, Any]
    """The failure of the skipped node."""


class NodeReuseControl(TypedDict):
    status: Literal["ran", "diverted"]
    args: NotRequired[Packed]
    """Present if a person had edited the tool call's arguments."""


WHEN = Op[NoFields, NoFields]("when")
"""Evaluates the node's condition. The result has a control if the condition is true."""
RECOVER = Op[RecoverExtra, NoFields]("recover")
"""Renders the outputs that `on_error` defines."""
NODE_REUSE = Op[NoFields, NodeReuseControl]("reuse_node")
"""Returns the node's outputs from an earlier run. The result has no control if the node must run."""
SKIP = Op[SkipExtra, NoFields]("skip")
"""Records that a person skipped the failed node, and returns its outputs."""
RECALL = Op[NoFields, NoFields]("recall")
"""Returns the recorded result of a cancelled side effect. The result has a control if there is no such record."""


# Requests for an approval or an event

RequestKind = Literal["approval", "wait", "node", "tool", "uncertain", "undo", "budget", "outage", "streak", "manual"]


class Question(TypedDict):
    """The subject of an approval request. A step that cannot continue returns one as `StepResult.ask`."""

    kind: RequestKind
    message: NotRequired[str]
    epoch: NotRequired[int]
    """Present if the call is paused: the number of times that its budget had been resumed."""
    fields: NotRequired[list[str] | None]
    """For an undo: the outputs of the uncertain step that it reads, or None if it does not read that step."""


class AskExtra(Question):
    request: str
    """The request's id."""


class AskControl(TypedDict, total=False):
    request: str
    timeout: float
    """The seconds until the request expires, or 0 if it never does."""
    reminder_interval: float
    """The seconds between reminders, if the request has any."""
    answer: dict[str, Any]
    """A serialized `ApprovalAnswer`, if the store already has one."""


class RemindExtra(TypedDict):
    request: str
    time: float
    """The time at which the reminder was due, which identifies it."""
    interval: float


class SettleExtra(TypedDict):
    request: str
    answer: dict[str, Any]
    """A serialized `ApprovalAnswer`."""


class SettleControl(TypedDict, total=False):
    invalid: str
    """The answer's validation error. The request stays open."""
    args: Packed
    """A tool call's edited arguments."""
    edits: Packed
    """A node's edited fields."""
    output: Packed
    """Present if an undo is approved: the outputs of the uncertain step."""


ASK = Op[AskExtra, AskControl]("ask")
"""Opens an approval request."""
REMIND = Op[RemindExtra, NoFields]("remind")
"""Reports that a request is still open."""
SETTLE = Op[SettleExtra, SettleControl]("settle")
"""Validates an answer and closes its request."""


def create_question_result(question: Question) -> StepResult:
    return StepResult(ask=cast("dict[str, Any]", question))


def get_question(result: StepResult) -> Question:
    """Return `result.ask`, which must not be None."""
    return cast("Question", result.ask)


# Pure steps, side effects and model calls


class ToolResult(TypedDict):
    status: Literal["ran", "skipped", "diverted"]
    output: Packed | None
    args: NotRequired[Packed | None]
    """Present if a person edited the arguments."""


class RunExtra(TypedDict, total=False):
    """Empty, except for a model node."""

    candidate: int
    """The index of the model to call, among the node's model and its fallbacks."""
    carry: Packed
    """The previous turn's output: a packed `AgentLoopState`."""
    results: list[ToolResult | None]
    """The result of each tool call of the previous turn, or None for an invalid call."""


class RunControl(TypedDict, total=False):
    """Returned by a model node that needs another turn."""

    calls: list[dict[str, Any] | None]
    """A serialized `ToolInvocation` for each tool call, or None for an invalid call."""
    attempts: int
    """The number of attempts that the node has used, if the model must correct its response."""


RUN = Op[RunExtra, RunControl]("run")
"""Executes a pure step, a side effect or one turn of a model node."""


# Maps, loops, subflows and sleeps


class MapBeginControl(TypedDict):
    count: int
    concurrency: int
    vars: dict[str, Packed]


class MapItemExtra(TypedDict):
    at: str
    """The item's path."""
    output: NotRequired[Packed]
    """The outputs that a person gave when skipping the item's `outputs`."""
    error: NotRequired[dict[str, Any]]
    """Present if the item failed within the map's `max_failures`."""


class MapReuseExtra(TypedDict):
    at: str
    """The prefix of the items' paths."""
    count: int


class MapReuseControl(TypedDict):
    ranges: list[tuple[int, int]]
    """The start and the exclusive end of each range of reused items, in ascending order."""


class MapCloseExtra(TypedDict):
    at: str
    """The prefix of the items' paths."""
    count: int
    failed: NotRequired[list[int]]
    """The indexes of the items that failed within the map's `max_failures`."""


class LoopBeginControl(TypedDict):
    max: int
    vars: dict[str, Packed]


class LoopEndPassExtra(TypedDict):
    state: Packed
    """The loop's state before this pass."""
    count: int
    """The number of passes made, including this one."""
    max: int


class SleepBeginControl(TypedDict):
    seconds: float


MAP_BEGIN = Op[NoFields, MapBeginControl]("begin")
"""Renders `over`, and outputs the packed items."""
MAP_REUSE = Op[MapReuseExtra, MapReuseControl]("reuse")
"""Copies the items of an earlier run that need no step to run again."""
MAP_ITEM = Op[MapItemExtra, NoFields]("item")
"""Saves the outputs of one item."""
MAP_CLOSE = Op[MapCloseExtra, NoFields]("close")
"""Collects the outputs of all items."""
LOOP_BEGIN = Op[NoFields, LoopBeginControl]("begin")
"""Outputs the loop's initial state."""
LOOP_END_PASS = Op[LoopEndPassExtra, NoFields]("end_pass")
"""Outputs the next state. The result has a control if the loop needs another pass."""
SUBFLOW_BEGIN = Op[NoFields, NoFields]("begin")
"""Outputs the subflow's validated inputs."""
SUBFLOW_CLOSE = Op[NoFields, NoFields]("close")
"""Renders the subflow's outputs."""
SLEEP_BEGIN = Op[NoFields, SleepBeginControl]("begin")
"""Computes the duration of the sleep."""
SLEEP_CLOSE = Op[NoFields, NoFields]("close")
"""Completes the node."""


# Activities that are not steps


class PendingUndosControl(TypedDict, total=False):
    undos: list[dict[str, Any]]
    """Serialized `UndoEntry` objects, in the order in which to run them."""


class RowFailure(TypedDict):
    type: str | None
    message: str
    pauses: NotRequired[bool]


class ClaimRowsControl(TypedDict):
    rows: int
    """The number of rows that the chunk claimed."""
    more: bool
    """Whether the batch still has unclaimed rows."""


class QueuedRow(TypedDict):
    """The initial fields of a row's `RunState`."""

    info: RunInfo | dict[str, Any]
    inputs: Packed


class LoadRowsControl(TypedDict):
    """The activity writes models, and the workflow receives them as dicts."""

    plan: Plan | dict[str, Any]
    queued: list[QueuedRow]
    epoch: int
    grouping: NotRequired[Grouping | dict[str, Any]]
    is_paused: NotRequired[bool]


PENDING_UNDOS = ControlSchema[PendingUndosControl]()
"""The result of the `record` and `finish` activities."""
ROW_FAILURES = ControlSchema[dict[str, RowFailure]]()
"""The result of the `finish_rows` activity, by run id."""
CLAIMED_ROWS = ControlSchema[ClaimRowsControl]()
"""The result of the `claim_rows` activity."""
LOADED_ROWS = ControlSchema[LoadRowsControl]()
"""The result of the `load_rows` activity."""
