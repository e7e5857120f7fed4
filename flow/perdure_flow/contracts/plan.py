"""The plan of a flow: the order and the policies that its workflow needs, without templates or prompts.

Plans are stored in the histories of runs in flight, so a field may be added with a default but never changed.
"""

import math
from fractions import Fraction
from typing import Literal

from pydantic import BaseModel, ConfigDict

RECOVERY_VERSION = 3
"""The first version of a program whose failures can pause its runs, and whose waiting map items hold no slot."""
UNATTENDED_VERSION = 4
"""The first version of a program in whose HTTP requests a nested `{env: NAME}` is a secret."""
DEFAULT_TIMEOUT_SECONDS = 300
"""The timeout of one attempt at a step whose node sets none."""
_MAX_RETRY_DELAY_SECONDS = 86_400
_MAX_BACKOFF_EXPONENT = 100

NodeKind = Literal["quick", "effect", "model", "approval", "wait", "map", "loop", "flow", "sleep"]
"""How a workflow executes a node.

A `quick` step is pure and runs as a local activity. An `effect` step has a side effect, and is never repeated silently.
"""
JoinMode = Literal["all", "any", "always"]
ErrorPolicy = Literal["interrupt", "pause"]
UsedFields = dict[str, list[str] | None]
"""The names that a node's templates read, each with the fields that they read, or None for all of its fields."""


class PayloadModel(BaseModel):
    """The base class of everything that is sent through Temporal."""

    model_config = ConfigDict(defer_build=True)


class FieldCondition(PayloadModel):
    """A `when` that only tests the truth of `name.field`, which the workflow can evaluate without an activity."""

    name: str
    field: str
    expected: bool = True


class PlannedNode(PayloadModel):
    ref: str
    """The key of the node's definition in the flow's snapshot."""
    type: str
    kind: NodeKind = "quick"
    waits: list[str] = []
    """The sibling nodes that must finish first. For an undo: all the names whose values must be kept for it."""
    needs: list[str] = []
    """The sibling or outer nodes to which `join` applies."""
    join: JoinMode = "all"
    senders: list[str] = []
    """The nodes that name this one as their exception flow."""
    uses: UsedFields = {}
    when: FieldCondition | bool = False
    """True if the node has a condition that an activity must evaluate, and False if it has no condition."""
    approve: bool = False
    timeout: float = DEFAULT_TIMEOUT_SECONDS
    patient: bool = False
    """Whether an attempt may wait in a queue or download a model before its timeout starts."""
    retries: int = 3
    retry_interval: float = 1
    retry_backoff: float = 1
    on_error: ErrorPolicy | Literal["output", "run"] | None = "interrupt"
    """None if the node sets no policy."""
    error_types: list[str] | None = None
    """The error types to which `on_error` applies, or None for all of them."""
    undo: PlannedNode | None = None
    body: PlannedBody | None = None
    subflow: str | None = None
    concurrency: int | None = None
    """For a map. If it is None, the map's `begin` op has the value."""
    max_failures: int | str | None = None

    def has_policy_for(self, error_type: str) -> bool:
        return self.on_error is not None and (self.error_types is None or error_type in self.error_types)

    def compute_max_failures(self, item_count: int) -> int:
        """Return how many of a map's `item_count` items may fail. A percentage is rounded down."""
        if isinstance(self.max_failures, str):
            return math.floor(Fraction(self.max_failures.removesuffix("%")) * item_count / 100)
        return self.max_failures or 0

    def compute_retry_delay(self, retry_count: int, min_seconds: float = 0) -> float:
        """Return the seconds to wait before the next attempt, when `retry_count` retries have been made.

        The delay grows exponentially and is at least `min_seconds`. It is capped at one day, or at `retry_interval`
        if that is longer.
        """
        backoff_seconds = self.retry_interval * self.retry_backoff ** min(retry_count, _MAX_BACKOFF_EXPONENT)
        return min(max(backoff_seconds, min_seconds), max(self.retry_interval, _MAX_RETRY_DELAY_SECONDS))


class PlannedBody(PayloadModel):
    nodes: dict[str, PlannedNode] = {}
    uses: UsedFields = {}
    """The names and fields that the body's outputs read."""
    on_error: ErrorPolicy | None = None
    """The policy of a flow or a subflow."""


class Plan(PayloadModel):
    root: PlannedBody
    subflows: dict[str, PlannedBody] = {}
    tools: dict[str, PlannedNode] = {}
    version: int = 2
    """The version of the program; see `RECOVERY_VERSION`."""
