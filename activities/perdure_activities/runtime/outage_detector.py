"""Deciding whether a failed model call of a batch fails its row or pauses the batch."""

import re
from collections import defaultdict

from cachetools import LRUCache

from perdure_activities.runtime.provider_health import PROVIDER_ERROR_TYPES, ProviderHealth, UsageCallback
from perdure_flow.contracts.payloads import Failure
lazy from perdure_activities.models import ModelRequest
lazy from perdure_activities.runtime.step import Step

MAX_IDENTICAL_FAILURES = 20
_MAX_UNPROBED_BAD_REQUESTS = 2
CONTENT_ERROR_TYPES: tuple[str, ...] = ("refused", "context_length")
_PROBE_ATTEMPTS = 3
_MAX_TRACKED_STEPS = 8192
# URLs, quoted values, request ids, token counts and times differ between errors that have one cause.
_VARIABLE_TEXT = re.compile(r"""https?://\S+|(?<!\w)'[^']*'|\b(?=[\w-]{0,100}\d)[\w-]+""")


def get_error_signature(error_type: str, message: str) -> str:
    """Return a text that is equal for errors with one cause. An `invalid_output` message describes one response."""
    return error_type if error_type == "invalid_output" else f"{error_type} {_VARIABLE_TEXT.sub('#', message)}"


class _FailureStreak:
    """The failed steps of one node and model that started after their last successful call did.

    The order of completion would mislead: failing steps are retried, so they finish together, after the others.
    """

    def __init__(self) -> None:
        self._success_start_time = 0.0
        self._start_times: dict[str, list[float]] = {}
        """By error signature."""

    def add_success(self, start_time: float) -> None:
        self._success_start_time = max(self._success_start_time, start_time)
        self._start_times = {
            signature: later_times
            for signature, start_times in self._start_times.items()
            if (later_times := [time for time in start_times if time > start_time])
        }

    def add_failure(self, signature: str, start_time: float) -> None:
        if start_time > self._success_start_time:
            self._start_times.setdefault(signature, []).append(start_time)

    def count_failures(self) -> int:
        return sum(map(len, self._start_times.values()))

    def is_long(self, signature: str) -> bool:
        return len(self._start_times.get(signature, ())) >= MAX_IDENTICAL_FAILURES


class OutageDetector:
    """Tracks the successes and failures of one batch's model calls on one worker."""

    def __init__(self) -> None:
        self._health = ProviderHealth(_PROBE_ATTEMPTS)
        """By model."""
        self._streaks: defaultdict[tuple[str, str], _FailureStreak] = defaultdict(_FailureStreak)
        self._start_times: LRUCache[tuple[str, int, str], float] = LRUCache(_MAX_TRACKED_STEPS)
        """The start of each step's first call."""
        self._row_specific_signatures: set[str] = set()
        """Errors whose streak does not pause the batch: they recurred after a resume, or a probe did not get them."""

    def record_start(self, step: Step, started_at: float) -> None:
        self._start_times.setdefault(_get_step_key(step), started_at)

    def record_success(self, step: Step, request: ModelRequest, started_at: float) -> None:
        model = request.config.model or ""
        self._health.record_success(model, started_at)
        self._streaks[step.input.ref, model].add_success(started_at)
        self._start_times.pop(_get_step_key(step), None)

    def has_succeeded(self, request: ModelRequest) -> bool:
        return self._health.has_succeeded_since(request.config.model or "", 0)

    def is_row_specific(self, failure: Failure) -> bool:
        return get_error_signature(failure.type, failure.message) in self._row_specific_signatures

    async def find_pause_reason(
        self, step: Step, request: ModelRequest, failure: Failure, on_usage: UsageCallback
    ) -> str | None:
        """Return why `failure` pauses the batch, or None if it fails only its row. `on_usage` gets a probe's usage."""
        if failure.type == "quota":
            return failure.message
        if failure.type == "cancelled":
            return None
        model = request.config.model or ""
        streak = self._streaks[step.input.ref, model]
        signature = get_error_signature(failure.type, failure.message)
        streak.add_failure(signature, self._start_times.pop(_get_step_key(step), step.started_at))
        is_long_streak = streak.is_long(signature)
        if step.input.redo:
            self._row_specific_signatures.add(signature)
        if failure.type in PROVIDER_ERROR_TYPES and await self._is_outage(request, failure, streak, on_usage):
            return failure.message
        planned_node = step.site.planned_node
        is_handled = planned_node.on_error in ("output", "run") and planned_node.has_policy_for(failure.type)
        if not is_long_streak or is_handled or signature in self._row_specific_signatures:
            return None
        if (
            failure.type in CONTENT_ERROR_TYPES
            and await self._health.send_probe(model, request, on_usage) != failure.type
        ):
            self._row_specific_signatures.add(signature)
            return None
        return f"{MAX_IDENTICAL_FAILURES} consecutive calls failed with the same error: {failure.message}"

    async def _is_outage(
        self, request: ModelRequest, failure: Failure, streak: _FailureStreak, on_usage: UsageCallback
    ) -> bool:
        """Return whether `failure` indicates an outage. A later successful call to the same model disproves one."""
        model = request.config.model or ""
        if await self._health.wait_for_success(model):
            return False
        is_isolated = self.has_succeeded(request) and streak.count_failures() <= _MAX_UNPROBED_BAD_REQUESTS
        if failure.type == "bad_request" and is_isolated:
            return False
        is_long_streak = streak.is_long(get_error_signature(failure.type, failure.message))
        if failure.type == "auth" and is_long_streak and not self.is_row_specific(failure):
            return True  # The streak pauses the batch anyway, so a rejected key is not sent again.
        return await self._health.send_probe(model, request, on_usage) in PROVIDER_ERROR_TYPES


def _get_step_key(step: Step) -> tuple[str, int, str]:
    return step.run.id, step.run.retry, step.path
