"""Simulated time for scripted failures, so that a case never waits for an outage to end."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from perdure.testing.cases import Answer
from perdure.testing.script import CaseState, UnscriptedError
from perdure_activities.runtime.outage_conditions import OutageConditions
from perdure_activities.runtime.step import Step
from perdure_flow.compiler.site_lookup import strip_indexes
from perdure_flow.contracts.payloads import OutageState

_OUTAGE_NOTE = (
    "note: {path} was retried as in an outage, until the flow's `outage_timeout` at most. "
    "To fail it instead, give it `retries` or `on_error`, or set `on_error: interrupt` at the top of the flow"
)


@dataclass
class _ScriptedCall:
    """The response that a call last received."""

    answer: Answer
    is_request_specific: bool
    remaining_seconds: float
    """The simulated time for which further attempts receive the same response."""
    delay_seconds: float = 0
    """The simulated time until the next attempt."""


class OutageSimulator(OutageConditions):
    """Selects the scripted response of each attempt. Only the delays between attempts take simulated time."""

    def __init__(self, states_by_run: Mapping[str, CaseState]) -> None:
        self._states_by_run = states_by_run
        self._calls: dict[CaseState, dict[str, _ScriptedCall]] = {}

    def take_answer(self, step: Step) -> Answer:
        """Return the failure that still lasts for the call of `step`, or else the next entry of the script."""
        state = self._states_by_run[step.run.id]
        calls = self._calls.setdefault(state, {})
        call = calls.get(step.input.key)
        if call is not None and call.delay_seconds == math.inf:
            raise UnscriptedError(
                f"{step.path} would be retried forever, because its scripted failure never ends and the flow's "
                "`outage_timeout` is 0; use a list that gives the failure `times` or a `duration`"
            )
        # The count of failures restarts when a paused step is resumed.
        if call is not None and step.call.failures and call.remaining_seconds > call.delay_seconds:
            call.remaining_seconds -= call.delay_seconds
        else:
            call = calls[step.input.key] = _start_call(state, step.path)
        planned_node = step.site.planned_node.model_copy(update={"retry_interval": step.node.retry_interval})
        call.delay_seconds = planned_node.compute_retry_delay(step.call.failures)
        return call.answer

    def measure_attempt_seconds(self, step: Step) -> float:
        return 0

    def schedule_wait(
        self, step: Step, outage: OutageState, *, backoff_seconds: float, min_seconds: float, max_seconds: float
    ) -> None:
        """Advance `outage` by the shortest random delay, or to the end of the scripted outage, and set no timer."""
        call = self._get_call(step)
        outage_seconds = 0 if call.is_request_specific else call.remaining_seconds
        call.delay_seconds = min(max(backoff_seconds / 2, min_seconds, outage_seconds), max_seconds)
        outage.delay_seconds = 0
        if call.delay_seconds < math.inf:
            outage.elapsed_seconds += call.delay_seconds
        self._states_by_run[step.run.id].warnings.append(_OUTAGE_NOTE.format(path=strip_indexes(step.path)))

    async def is_provider_healthy(self, step: Step, outage: OutageState) -> bool:
        return self._get_call(step).is_request_specific

    def is_provider_unstable(self, step: Step) -> bool:
        return False

    def _get_call(self, step: Step) -> _ScriptedCall:
        return self._calls[self._states_by_run[step.run.id]][step.input.key]


def _start_call(state: CaseState, path: str) -> _ScriptedCall:
    answer = state.answers.take_entry(path)
    key = state.answers.get_key(path)
    is_unlimited = answer.duration == "unlimited" or not isinstance(state.case.script[key], list)
    duration_seconds = math.inf if is_unlimited else float(answer.duration or 0)
    # A scripted HTTP 500 for one item implies that the server responds to the other items.
    is_item_error = answer.output is not None and answer.output.get("status") == 500 and key != strip_indexes(key)
    return _ScriptedCall(answer, is_item_error or answer.effective_cause == "request", duration_seconds)
