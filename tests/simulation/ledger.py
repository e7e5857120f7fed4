"""What the simulation observed in one scenario, independently of Perdure's records. Times are Unix times."""

import json
import re
from dataclasses import dataclass, field

UNDO = "~undo"
VALID_EDIT = "resume --flow"
INVALID_EDIT = "resume --flow (invalid)"
TOKENS_PER_RESPONSE = 1_000_000
"""So large that dividing a usage by it counts whole responses, whatever was estimated for aborted ones."""


@dataclass
class Entry:
    """One request to the model server or the effects server."""

    receipt: int
    """The entry's index. A successful response contains `receipt-N`, which identifies it in Perdure's records."""
    kind: str
    """`call`, `effect` or `undo`."""
    run: str
    operation: str
    key: str
    arrived: float
    turn: int = 0
    quoted_receipts: list[int] = field(default_factory=list)
    request_digest: str = ""
    """Of a model call's messages, or of an effect without its run id, idempotency key and code version."""
    code_version: int | None = None
    """For a Python step, the number of edits that its module had."""
    in_outage: bool = False
    """It failed because of a ProviderFailure that lasts until the operator fixes it."""
    status: int = 200
    """An effect or undo is applied on arrival if this is 200."""
    drops_connection: bool = False
    delivered: bool = False
    """The whole response was written while the client was connected."""
    closed: float | None = None
    already_recorded: list[int] = field(default_factory=list)
    """The receipts of earlier entries with the same `identity` that were in the records when this one arrived."""

    @property
    def identity(self):
        """Equal for all attempts at one call or effect."""
        return self.run, self.operation, self.key, self.turn

    def __str__(self):
        return f"{self.kind} {self.run} {self.operation} (receipt {self.receipt})"


@dataclass
class Decision:
    """An `approve` or `reject` command."""

    run: str
    request: str
    """The request's id and creation time."""
    kind: str
    operation: str
    approved: bool
    time: float


@dataclass
class AppliedFault:
    kind: str
    event: str
    started: float
    ended: float | None = None


@dataclass
class CommandLog:
    arguments: list[str]
    started: float
    action: str | None = None
    """The operator's action, if the command's name does not identify it."""
    code_version: int | None = None
    """The version of the Python file, if the command is one that loads the present file."""
    signalled: float | None = None
    """When it was first sent SIGKILL, SIGTERM or SIGINT."""
    ended: float | None = None
    exit_code: int | None = None
    output: str = ""

    def __str__(self):
        return f"`{' '.join(self.arguments)}`"


@dataclass
class ProviderFailure:
    """The status with which the model server answers every request."""

    status: int
    remaining_count: int | None = None
    """The number of requests until it ends, or None if it lasts until the operator fixes it."""


@dataclass
class Pause:
    """A paused run or batch, as the operator saw it while no command was running."""

    id: str
    time: float
    failed_steps: list[str] = field(default_factory=list)


@dataclass
class Ledger:
    entries: list[Entry] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    faults: list[AppliedFault] = field(default_factory=list)
    commands: list[CommandLog] = field(default_factory=list)
    pauses: list[Pause] = field(default_factory=list)
    provider_failure: ProviderFailure | None = None
    stall: str | None = None
    """Why the operator stopped early, if it did."""


def get_operation(path):
    """Remove tool call indexes and body attempt numbers from a node's path, so that a repeat is the same operation."""
    return re.sub(r"\[\d+:\d+\]|~\d+", "", path)


def get_lineage(run_id):
    """Return the id that a run shares with its reruns, and a batch row with its retries."""
    return re.split(r"[-~]", run_id)[0]


def get_node_name(operation):
    return operation.rpartition(".")[2]


def is_tool_call(operation):
    return get_node_name(operation).startswith("tool")


def find_receipts(value):
    return [int(number) for number in re.findall(r"receipt-(\d+)", json.dumps(value))]
