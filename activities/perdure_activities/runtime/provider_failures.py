"""The default handling of a provider's failure: wait for an outage to end, and pause for a rejected key or quota."""

import time

from perdure_activities.runtime.outage_conditions import get_provider_key
from perdure_activities.runtime.step import Step
from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import Failure, OutageState
from perdure_flow.definition.flow import DEFAULT_OUTAGE_TIMEOUT_SECONDS
from perdure_flow.errors import StepError

MAX_RETRY_DELAY_SECONDS = 60
CHAT_OUTAGE_TIMEOUT_SECONDS = 30
_MIN_RETRY_DELAY_SECONDS = 0.01
_MIN_BACKOFF_FACTOR = 2
_MAX_BACKOFF_EXPONENT = 20
_OUTAGE_ERROR_TYPES = ("rate_limit", "unavailable")
_ACCOUNT_ERROR_TYPES = ("auth", "quota")
_AMBIGUOUS_STATUSES = (200, 500)
"""An outage and a request that the provider cannot process both cause these. 200 is an error inside a response."""
_ISOLATED_FAILURE_LIMIT = 2
_ISOLATED_FAILURE_LIMIT_IF_UNSTABLE = 10
"""Applies while other calls fail and then succeed, because a request may then fail repeatedly by chance."""


async def apply_provider_policy(step: Step, error: StepError, failure: Failure) -> bool:
    """Decide what follows a provider's failure. Return False if the node's `retries` apply instead.

    Sets `failure.outage` if the call is retried later, or `failure.pauses` if the run pauses. If it sets neither, the
    step fails or pauses its batch.
    """
    if not _has_default_policy(step, failure):
        return False
    if failure.type in _ACCOUNT_ERROR_TYPES:
        if step.node.kind == "model" and _can_pause_run(step):
            failure.assumes_first_work = _is_first_work(step)
            failure.pauses = not failure.assumes_first_work
        return failure.pauses
    if failure.type not in _OUTAGE_ERROR_TYPES and not _is_default_model_timeout(step, failure):
        return False
    is_unreachable = failure.type == "unavailable" and error.status is None
    if is_unreachable and _is_first_work(step):
        failure.assumes_first_work = True
        return False
    if not error.retryable:
        failure.pauses = is_unreachable and _can_pause_run(step)
        return True
    outage = await _add_failure(step, error)
    if outage is not None:
        _schedule_retry(step, error, failure, outage)
    return True


def record_success(step: Step) -> None:
    """Note a successful call, which shows that the failures of other calls are not an outage."""
    if step.is_repeatable:
        health = step.services.provider_health
        health.record_success(get_provider_key(step), step.started_at, has_recovered=step.call.failures > 0)


def _has_default_policy(step: Step, failure: Failure) -> bool:
    recovery = step.input.recovery
    if recovery is None or failure.type in recovery.handled_types or failure.pauses:
        return False
    has_fallback = step.has_fallback or "candidate" in ops.RUN.get_extra(step.input)
    return step.is_repeatable and step.node.retries is None and not has_fallback


def _is_first_work(step: Step) -> bool:
    """Return whether failing loses nothing. A batch that has made a model call has more to lose than one row."""
    recovery = step.input.recovery
    return recovery is not None and recovery.is_first_work and not step.services.budget_guard.has_batch_spent(step)


def _can_pause_run(step: Step) -> bool:
    """A person waits for a chat turn, and a batch's model call pauses the whole batch through `on_last_failure`."""
    return step.run.thread is None and step.on_last_failure is None


def _is_default_model_timeout(step: Step, failure: Failure) -> bool:
    """Return whether a provider has stopped responding, as opposed to exceeding a timeout that the flow sets."""
    request = step.model_request
    return (
        failure.type == "timeout"
        and request is not None
        and (step.node.timeout, request.config.timeout) == (None, None)
    )


async def _add_failure(step: Step, error: StepError) -> OutageState | None:
    """Return the call's outage state after `error`, or None if the error is specific to the request."""
    conditions = step.services.outage_conditions
    outage = step.outage.model_copy()
    outage.failure_count += 1
    outage.first_failed_at = outage.first_failed_at or time.time()
    is_ambiguous = error.type == "timeout" or (error.type == "unavailable" and error.status in _AMBIGUOUS_STATUSES)
    is_past_retries = outage.failure_count > step.site.planned_node.retries
    if is_ambiguous and is_past_retries and await conditions.is_provider_healthy(step, outage):
        outage.isolated_count += 1
        is_unstable = conditions.is_provider_unstable(step)
        if outage.isolated_count >= (_ISOLATED_FAILURE_LIMIT_IF_UNSTABLE if is_unstable else _ISOLATED_FAILURE_LIMIT):
            return None
    else:
        outage.isolated_count = 0
    outage.elapsed_seconds += outage.delay_seconds + conditions.measure_attempt_seconds(step)
    return outage


def _schedule_retry(step: Step, error: StepError, failure: Failure, outage: OutageState) -> None:
    """Set the delay until the next attempt, or end the wait if that would be after the timeout."""
    timeout_seconds = _get_outage_timeout(step)
    remaining_seconds = timeout_seconds - outage.elapsed_seconds if timeout_seconds else float("inf")
    retry_after_seconds = error.retry_after_seconds or 0
    if remaining_seconds <= retry_after_seconds:
        detail = f"retried for {outage.elapsed_seconds:,.0f} s"
        if remaining_seconds > 0:
            detail = f"the provider allows the next attempt in {retry_after_seconds:,.0f} s"
        failure.message += f" ({detail})"
        failure.pauses = step.run.thread is None  # A row pauses alone if the provider serves the other rows.
        return
    backoff_seconds = _compute_backoff(step, outage)
    step.services.outage_conditions.schedule_wait(
        step, outage, backoff_seconds=backoff_seconds, min_seconds=retry_after_seconds, max_seconds=remaining_seconds
    )
    failure.outage = outage


def emit_outage_wait(step: Step, failure: Failure, outage: OutageState) -> None:
    step.emit(
        "retry", text=failure.message, data={"type": failure.type, "seconds": outage.delay_seconds, "outage": True}
    )
    text = f"waiting for an outage to end ({failure.type}); the next attempt is in {outage.delay_seconds:,.1f} s"
    step.emit("progress", text=text, data={"outage": True})


def _compute_backoff(step: Step, outage: OutageState) -> float:
    """Return an exponential delay, which does not grow while other requests succeed."""
    node = step.node
    exponent = 0 if outage.isolated_count else min(outage.failure_count - 1, _MAX_BACKOFF_EXPONENT)
    factor = max(node.retry_backoff, _MIN_BACKOFF_FACTOR)
    delay_seconds = max(node.retry_interval, _MIN_RETRY_DELAY_SECONDS) * factor**exponent
    return min(delay_seconds, MAX_RETRY_DELAY_SECONDS)


def _get_outage_timeout(step: Step) -> float:
    """Return the timeout of the step's subflow if it sets one, or else of the root flow. 0 means no limit."""
    timeout_seconds = step.site.module.flow.outage_timeout
    if timeout_seconds == DEFAULT_OUTAGE_TIMEOUT_SECONDS:
        timeout_seconds = step.site.program.flow.outage_timeout
    if step.run.thread is None:
        return timeout_seconds
    return min(timeout_seconds or CHAT_OUTAGE_TIMEOUT_SECONDS, CHAT_OUTAGE_TIMEOUT_SECONDS)
