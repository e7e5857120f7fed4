"""Conversion of a recorded run's failed attempts, outages and pauses to scripted failures and decisions."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any, Self, get_args

from perdure.client.facade import AsyncClient
from perdure.records import AttemptError, Error, NodeRecord
from perdure.testing.cases import RETRYABLE_ERROR_TYPES
from perdure_flow.compiler.program import NodeSite
from perdure_flow.errors import ErrorType

type _Fields = dict[str, Any]

_OUTAGE_ERROR_TYPES = ("rate_limit", "unavailable", "timeout")


@dataclass
class FailureHistory:
    """The failures of one run, according to its events.

    With `forces_outcomes`, each scripted failure pauses or fails its step as it did in the run, whatever the flow's
    policies. That reproduces what depended on timing, such as a failure during a pause that a person had requested.
    """

    forces_outcomes: bool
    _failures: dict[str, deque[Error]] = field(default_factory=dict)
    """By path, the failures that paused the run and that no scripted failure reproduces yet."""
    _scripted_pause_counts: Counter[str] = field(default_factory=Counter)
    _outage_attempts: set[tuple[str, int]] = field(default_factory=set)
    """The path and the number of each attempt after which a step waited for an outage to end."""

    @classmethod
    async def load(cls, client: AsyncClient, run_id: str, *, forces_outcomes: bool) -> Self:
        steps = await client.steps(run_id)
        history = cls(forces_outcomes)
        async for event in client.events(run_id):
            if event.type == "retry" and event.data.get("outage"):
                history._outage_attempts.add((event.node or "", event.attempt or 0))
            elif event.type == "node_finished" and event.data.get("status") == "failed" and event.data.get("error"):
                history._failures.setdefault(event.node or "", deque()).append(Error(**event.data["error"]))
        for path, failures in history._failures.items():
            if path in steps and steps[path].status in ("failed", "uncertain"):
                failures.pop()  # Every earlier failure of a step was followed by a resume.
        return history

    def convert_errors(
        self, path: str, site: NodeSite, errors: list[AttemptError], *, is_curable: bool | None
    ) -> list[_Fields]:
        """Return the script entries for the `errors` of one call.

        `is_curable` is whether the last error was retryable, or None if the call did not end with that error.
        """
        entries = []
        attempts: list[AttemptError] = []
        for error in errors:
            attempts.append(error)
            if self._take_pause(path, error):
                entries += self._convert_paused_attempts(path, site, attempts)
                attempts = []
        if attempts and is_curable is not None:
            return entries + self._convert_failed_attempts(path, site, attempts, is_curable=is_curable)
        return entries + self._convert_retried_attempts(path, attempts)

    def list_decisions(self, path: str, step: NodeRecord, *, has_requests: bool) -> list[Any]:
        """Return the decisions at the pauses of the step at `path`, once all its calls have been converted.

        The replay may need only the first of them, because the flow may have been corrected during a pause.
        """
        pause_count = self._scripted_pause_counts[path]
        unscripted_count = len(self._failures.get(path, ()))
        if step.type == "item":
            # The records do not distinguish an item's skipped outputs from those that a corrected flow rendered.
            return [_convert_skip(step)] if unscripted_count and step.status == "completed" else []
        if not is_skipped_failure(step):
            return ["resume"] * (pause_count + unscripted_count)
        if has_requests:
            pause_count += unscripted_count
        return [*["resume"] * (pause_count - 1), _convert_skip(step)]

    def list_forced_failures(self, step: NodeRecord) -> list[_Fields]:
        """Return the script entries that make a skipped step that makes no call pause the run."""
        if not self.forces_outcomes or step.error is None or not is_skipped_failure(step):
            return []
        return [_convert_forced_pause(step.error)]

    def _take_pause(self, path: str, error: AttemptError) -> bool:
        """Return whether `error` paused the run. A call's record has only its latest errors, so some have no match."""
        failures = self._failures.get(path, deque())
        failure = Error(type=error.type, message=error.message, attempts=error.attempts)
        if failure not in failures:
            return False
        failures.remove(failure)
        self._scripted_pause_counts[path] += 1
        return True

    def _convert_paused_attempts(self, path: str, site: NodeSite, attempts: list[AttemptError]) -> list[_Fields]:
        if self.forces_outcomes:
            return [_convert_forced_pause(attempts[-1])]
        if self._is_outage(path, attempts):
            return [_convert_outage(attempts)]
        is_curable = attempts[-1].type in RETRYABLE_ERROR_TYPES
        return self._convert_failed_attempts(path, site, attempts, is_curable=is_curable)

    def _convert_failed_attempts(
        self, path: str, site: NodeSite, attempts: list[AttemptError], *, is_curable: bool
    ) -> list[_Fields]:
        if self.forces_outcomes and site.node.retries is None:
            is_curable = False
        if is_curable and self._is_outage(path, attempts):
            cause = {} if attempts[-1].type == "rate_limit" else {"cause": "request"}
            return [_convert_outage(attempts) | cause]
        # An error that only exhausted the node's retries is still retryable for the enclosing body.
        is_retryable = is_curable and len(attempts) > site.planned_node.retries
        last_entry = _convert_error(attempts[-1], retryable=is_retryable)
        return [*self._convert_retried_attempts(path, attempts[:-1]), last_entry]

    def _convert_retried_attempts(self, path: str, attempts: list[AttemptError]) -> list[_Fields]:
        entries = []
        for error in attempts:
            entry = _convert_error(error, retryable=True)
            if error.type == "timeout" and (path, error.attempts) in self._outage_attempts:
                entry["cause"] = "outage"
            entries.append(entry)
        return entries

    def _is_outage(self, path: str, attempts: list[AttemptError]) -> bool:
        has_waited = any((path, error.attempts) in self._outage_attempts for error in attempts)
        return has_waited and attempts[-1].type in _OUTAGE_ERROR_TYPES


def is_skipped_failure(step: NodeRecord) -> bool:
    """Return whether `step` failed and a person then skipped it."""
    return step.status == "skipped" and step.error is not None


def _convert_skip(step: NodeRecord) -> Any:
    output = {name: value for name, value in (step.output or {}).items() if value is not None}
    return {"action": "skip", "output": output} if output else "skip"


def _convert_outage(attempts: list[AttemptError]) -> _Fields:
    """Return one entry for all `attempts`. The last error's message is avoided, because the engine extends it."""
    error = next(error for error in attempts if error.type == attempts[-1].type)
    return {**_convert_error(error, retryable=True), "duration": "unlimited"}


def _convert_forced_pause(error: Error) -> _Fields:
    error_type = error.type if error.type in get_args(ErrorType) else "failed"
    return {"fail": error_type, "message": error.message, "pause": True}


def _convert_error(error: Error, *, retryable: bool) -> _Fields:
    entry: _Fields = {"fail": error.type, "message": error.message}
    if retryable != (error.type in RETRYABLE_ERROR_TYPES):
        entry["retryable"] = retryable
    return entry
