"""`RunFilter`: the conditions by which runs are listed."""

from dataclasses import dataclass

from perdure_store.rows import StoredRunSummary
from perdure_store.store import Store


@dataclass(frozen=True)
class RunFilter:
    """A run matches if it meets every condition that is not None. Rows of a batch match only with their `batch`."""

    flow: str | None = None
    status: str | None = None
    thread: str | None = None
    batch: str | None = None
    since_timestamp: float | None = None
    """The earliest time at which the run finished or paused, or else started."""
    error_type: str | None = None

    @property
    def reads_encrypted_columns(self) -> bool:
        """Whether a condition depends on `error` or `pause`, which the database cannot evaluate."""
        return self.since_timestamp is not None or self.error_type is not None

    def matches(self, store: Store, run: StoredRunSummary, status: str) -> bool:
        """Evaluate the conditions that the database cannot. `status` is the one that the run's record shows."""
        if self.status not in (None, status):
            return False
        if not self.reads_encrypted_columns:
            return True
        pause = store.runs.get_pause(run)
        if pause is None:
            error = store.database.decode_json(run.error)
            changed_at = run.finished or run.created
        else:
            # If a person paused the run, a bulk retry of some error must not select it.
            error = pause.error if pause.reason is None else None
            changed_at = pause.time
        is_recent = self.since_timestamp is None or changed_at >= self.since_timestamp
        return is_recent and self.error_type in (None, error and error["type"])
