"""The records that describe runs and batches. The client returns them, and the CLI and HTTP API serialize them."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

RunStatus = Literal["running", "waiting", "paused", "interrupted", "completed", "failed", "cancelled"]
NodeStatus = Literal[
    "pending", "running", "waiting", "interrupted", "completed", "failed", "cancelled", "skipped", "uncertain"
]
RowStatus = Literal["pending", "running", "waiting", "paused", "completed", "failed", "cancelled"]
EventType = Literal[
    "node_started",
    "progress",
    "text",
    "thought",
    "tool_call",
    "retry",
    "restart",
    "request",
    "reminder",
    "answered",
    "node_finished",
    "run_waiting",
    "run_paused",
    "run_resumed",
    "run_finished",
]


class Record(BaseModel):
    model_config = ConfigDict(defer_build=True, use_attribute_docstrings=True, serialize_by_alias=True)


class Usage(Record):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    total_tokens: int = 0
    cost: float | None = 0
    """In US dollars; null if any price is unknown."""


class Error(Record):
    type: str
    message: str
    attempts: int


class RunError(Error):
    node: str | None = None


class AttemptError(Error):
    """One failed attempt. `attempts` is the attempt's number among all the attempts of its node."""

    response: str | None = None
    """The model's response, if there was one."""


class NodeRecord(Record):
    type: str
    status: NodeStatus = "pending"
    """`uncertain` means that the node did not complete, and that its side effect may have happened."""
    attempts: int = 0
    output: dict[str, Any] | None = None
    error: Error | None = None
    usage: Usage | None = None
    """Includes the usage of nested nodes and failed attempts."""
    reused: bool = False
    """Whether the result was reused from the run's `origin`, at no cost."""
    started: datetime | None = None
    finished: datetime | None = None


class CallRecord(Record):
    """One model call or side effect."""

    key: str
    request: dict[str, Any] | None
    """The body of the latest request to the model."""
    output: dict[str, Any] | None
    errors: list[AttemptError]
    usage: Usage


class Request(Record):
    """A request for a person's approval or input, or a `wait` node's request for an event."""

    id: str
    run: str
    node: str
    kind: str
    """`approval` (a node of that type), `node` or `tool` (whether it may run), `uncertain` (whether an interrupted side
    effect may run again), `undo` (whether to undo it), `budget`, or `wait`, which `signal` answers."""
    message: str | None = None
    tool: str | None = None
    arguments: dict[str, Any] | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    """The JSON Schema that an approval's `data`, a wait's event or a tool's edited arguments, must match."""
    created: datetime
    expires: datetime | None = None
    reminder_interval: float | None = None
    """In seconds."""


class Action(Record):
    """Something that a person or a program did to a run, a batch, a flow or a token."""

    id: str
    created: datetime
    actor: str
    """`token:NAME` over HTTP, `user:NAME` for an OS user's command or Python program, `callback` for a callback URL, or
    `temporal` for a direct signal."""
    kind: str
    """Such as `approve`, `reject`, `cancel`, `pause`, `resume`, `skip`, `signal`, `rerun` or `edit_prompt`."""
    flow: str | None = None
    run: str | None = None
    batch: str | None = None
    target: str | None = None
    """The affected node path, prompt, schedule, delivery, template or token."""
    details: dict[str, Any] = {}
    """Such as a `comment` or the edited `arguments`. A value over 2,000 characters is a truncated string."""
    confirmed: bool = True
    """False while the operation is in progress, or if it crashed or failed and so may not have taken effect."""


class RunSummary(Record):
    id: str
    flow: str
    status: RunStatus
    error: RunError | None = None
    reason: str | None = None
    """Why the run is paused, if a person paused it."""
    usage: Usage
    created: datetime
    finished: datetime | None = None
    thread: str | None = None
    batch: str | None = None
    origin: str | None = None
    """For a rerun, the id of the run whose results it reuses."""
    trigger: str | None = None
    """The name of the schedule or webhook that started the run or its origin."""
    triggered: datetime | None = None
    """The scheduled time, or when the webhook was received."""


class RunRecord(RunSummary):
    inputs: dict[str, Any]
    outputs: dict[str, Any]
    nodes: dict[str, NodeRecord]
    """The flow's top-level nodes. `steps` also returns the nested nodes."""
    undos: dict[str, NodeRecord]
    """Each undo that was attempted, by the path of the work that it compensates."""
    uncertain: list[str] = []
    """The paths, at any depth, of side effects that may or may not have happened, and have not been undone."""
    pending_undos: list[str] = []
    """The paths of work whose undo did not run although the run failed or was cancelled. `cancel` runs them."""
    requests: list[Request]
    failed_steps: list[str] = []
    """While the run is paused, the paths of the steps that `resume` retries and that `skip` accepts."""
    advice: str | None = None
    """For a paused or failed run: the work that is kept, and the commands that continue it."""
    actions: list[Action] = []
    """Who did what to the run: the latest 100 actions, oldest first."""


class Event(Record):
    id: int
    """Increases within a run. Pass the last id received as `after` to continue from that event."""
    type: EventType
    """After `restart`, the node's current response starts again: discard the text that it has streamed."""
    time: float
    node: str | None = None
    attempt: int | None = None
    text: str = ""
    data: dict[str, Any] = {}


class BatchRecord(Record):
    id: str
    flow: str
    status: RunStatus
    """`failed` once all rows have finished and any has failed."""
    message: str | None = None
    """The reason that the batch is paused."""
    rows: int
    """The number of rows to run. With a row limit, it is less than `table_rows`."""
    table_rows: int
    pending: int = 0
    running: int = 0
    waiting: int = 0
    paused: int = 0
    completed: int = 0
    failed: int = 0
    cancelled: int = 0
    uncertain_rows: list[int] = []
    """The numbers of the first 1,000 rows that have an uncertain side effect. Empty while the batch is running."""
    pending_undo_rows: list[int] = []
    """The numbers of the first 1,000 rows with undos that did not run, which `cancel` runs. Empty while running."""
    concurrency: int
    usage: Usage
    projected: Usage | None = None
    """With a row limit, the usage extrapolated to the whole table."""
    max_cost: float | None = None
    max_tokens: int | None = None
    output: str | None = None
    created: datetime
    actions: list[Action] = []
    """Who did what to the batch and its rows: the latest 100 actions, oldest first."""


class BatchRow(Record):
    row: int
    """The row's number, starting at 1."""
    run: str | None
    """The id of the row's run; null if it has none yet."""
    status: RowStatus
    inputs: dict[str, Any]
    outputs: dict[str, Any] | None
    error: RunError | None
