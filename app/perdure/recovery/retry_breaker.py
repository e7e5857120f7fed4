"""`CircuitBreaker`: stops retrying the runs whose cause of failure persists."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from perdure.records import RunError

PROVIDER_FAILURE_LIMITS = {"auth": 5, "quota": 5, "unavailable": 5, "rate_limit": 8}
"""For each error that any run can meet, the number of consecutive failures which show that it persists."""
DEFAULT_FAILURE_LIMIT = 25
"""The same for other errors. It is higher, because each may be specific to one run."""
MAX_STALLED_RUNS = 5


class FailureGroup(NamedTuple):
    """The runs of one flow that had one type of error before the retry. They probably share a cause."""

    flow: str
    error_type: str | None


@dataclass
class _GroupState:
    has_success: bool = False
    failure_counts: Counter[str] = field(default_factory=Counter)
    """The failures since the last success, by error type."""
    last_failure_time: float = -math.inf
    stalled_runs: dict[str, str] = field(default_factory=dict)
    """The error message, by id, of each run that has started to wait out an outage since the last success."""
    persistent_error: RunError | None = None


class CircuitBreaker:
    """Decides for each group separately, so that one flow's rejected key does not stop the runs of other flows."""

    def __init__(self) -> None:
        self._states: defaultdict[FailureGroup, _GroupState] = defaultdict(_GroupState)

    def is_blocked(self, group: FailureGroup) -> bool:
        """Return whether no run of `group` may start, because an error persists or many runs wait out an outage."""
        state = self._states[group]
        return state.persistent_error is not None or len(state.stalled_runs) >= MAX_STALLED_RUNS

    def get_persistent_error(self, group: FailureGroup) -> RunError | None:
        """Return the error because of which no more runs of `group` may start, if there is one."""
        return self._states[group].persistent_error

    def get_outage_message(self, group: FailureGroup) -> str | None:
        """Return the error's message while a run of `group` waits out an outage, and none succeeds."""
        return next(iter(self._states[group].stalled_runs.values()), None)

    def record_success(self, group: FailureGroup) -> None:
        self._states[group] = _GroupState(has_success=True)

    def record_failure(self, group: FailureGroup, error: RunError, start_time: float, now: float) -> None:
        """Count the failure of a run that started at the monotonic time `start_time`.

        Concurrent runs that meet a provider's error count once, because one short incident can fail all of them.
        """
        state = self._states[group]
        if error.type in PROVIDER_FAILURE_LIMITS and start_time < state.last_failure_time:
            return
        state.last_failure_time = now
        state.failure_counts[error.type] += 1
        failure_count = state.failure_counts[error.type]
        if error.type in PROVIDER_FAILURE_LIMITS and not state.has_success:
            # Many flows can share one key, so each does not need its own series of failures.
            failure_count = sum(other.failure_counts[error.type] for other in self._states.values())
        if failure_count >= PROVIDER_FAILURE_LIMITS.get(error.type, DEFAULT_FAILURE_LIMIT):
            state.persistent_error = error

    def record_stall(self, group: FailureGroup, run_id: str, message: str) -> None:
        self._states[group].stalled_runs[run_id] = message

    def discard_stall(self, group: FailureGroup, run_id: str) -> None:
        self._states[group].stalled_runs.pop(run_id, None)
