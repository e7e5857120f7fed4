"""The records that describe a retry of many runs."""

from typing import Literal

from perdure.records import Record, RunError

RetryAction = Literal["resume", "rerun", "continue", "skip"]
RetryItemStatus = Literal[
    "pending", "running", "completed", "failed", "cancelled", "paused", "waiting", "skipped", "error"
]


class RetryItem(Record):
    """One run or batch that a retry has matched."""

    id: str
    kind: Literal["run", "batch"]
    flow: str
    action: RetryAction
    """`continue` takes over work that an earlier retry left interrupted."""
    rerun: str | None = None
    """The id of the latest rerun that this retry has started for it."""
    status: RetryItemStatus = "pending"
    """`skipped` means that it needs no retry, or not this kind, and `error` that it could not be retried."""
    error: RunError | None = None
    """Its latest error: the one before the retry, until the retry has a result."""
    message: str | None = None
    """Why it is skipped, could not be retried, or is paused without an `error`."""

    def mark_skipped(self, reason: str) -> None:
        self.action = "skip"
        self.status = "skipped"
        self.message = reason


class RetryRecord(Record):
    id: str
    status: Literal["planned", "running", "finished", "stopped"]
    """`planned` is a dry run. `stopped` means that it ended with items still pending."""
    total: int
    counts: dict[RetryItemStatus, int]
    """The number of items with each status."""
    concurrency: int
    """The number of runs that it currently allows at once."""
    messages: list[str]
    """Why it has stopped or is waiting, or why nothing matched."""
    items: list[RetryItem]
