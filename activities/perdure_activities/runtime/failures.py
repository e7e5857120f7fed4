"""Converting exceptions to recorded failures, and failures to Temporal's errors."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from temporalio import activity
from temporalio.exceptions import ApplicationError

from perdure_flow.contracts.payloads import Failure
from perdure_flow.contracts.plan import RECOVERY_VERSION
from perdure_flow.errors import PerdureError, SetupError, StepError
from perdure_flow.truncation import MAX_DETAIL_LENGTH, truncate_for_message
from perdure_store.database import StoreUnavailable
lazy from perdure_activities.runtime.step import Step

MAX_MESSAGE_LENGTH = 2000
_MIN_RETRY_DELAY_SECONDS = 0.001
_MAX_INTERNAL_ATTEMPTS = 6
_log = logging.getLogger("perdure")


def to_application_error(failure: Failure, retry_delay_seconds: float | None = None) -> ApplicationError:
    """Return the error that reports `failure` to the workflow. It is retryable only with `retry_delay_seconds`."""
    retry_delay = None
    if retry_delay_seconds is not None:
        retry_delay = timedelta(seconds=max(retry_delay_seconds, _MIN_RETRY_DELAY_SECONDS))
    return ApplicationError(
        failure.message,
        failure.model_dump(exclude={"type", "message"}, exclude_defaults=True),
        type=failure.type,
        non_retryable=retry_delay is None,
        next_retry_delay=retry_delay,
    )


@contextmanager
def limit_internal_retries() -> Iterator[None]:
    """Make an unexpected exception non-retryable after `_MAX_INTERNAL_ATTEMPTS`, since the run would otherwise hang.

    An unavailable store is retried without limit.
    """
    try:
        yield
    except StoreUnavailable, ApplicationError:
        raise
    except Exception as error:
        if activity.info().attempt < _MAX_INTERNAL_ATTEMPTS:
            raise
        _log.exception("the activity %s failed %d times", activity.info().activity_type, _MAX_INTERNAL_ATTEMPTS)
        message = truncate_for_message(f"{type(error).__name__}: {error}", MAX_DETAIL_LENGTH)
        raise to_application_error(Failure(type="internal", message=message)) from None


def is_timeout(step: Step, error: BaseException) -> bool:
    """Return whether `error` comes from the attempt's timeout, which is also how `Step.stop` ends it."""
    return isinstance(error, TimeoutError) and step.timeout is not None and step.timeout.expired()


def classify_error(step: Step, step_error: StepError) -> tuple[Failure, float | None]:
    """Return the redacted failure, and the seconds until the next attempt, or None if there is none."""
    failure = Failure(
        type=step_error.type,
        message=step.redact(step_error.message)[:MAX_MESSAGE_LENGTH].encode(errors="replace").decode(),
        attempts=step.attempts,
        curable=step_error.retryable,
        fallback=step.has_fallback and not step.is_stopped,
        pauses=step_error.pauses and step.site.program.version >= RECOVERY_VERSION,
    )
    planned_node = step.site.planned_node
    # Failures during an outage use none of the node's retries.
    retry_count = max(step.call.failures - step.outage.failure_count, 0)
    if not step_error.retryable or failure.pauses or retry_count >= planned_node.retries:
        return failure, None
    return failure, planned_node.compute_retry_delay(retry_count, step_error.retry_after_seconds or 0)


def to_step_error(step: Step, error: Exception) -> StepError:
    if step.is_stopped:
        return StepError("cancelled", "the step was cancelled")
    if is_timeout(step, error):
        timeout_seconds = step.site.planned_node.timeout
        return StepError("timeout", f"the step did not finish within {timeout_seconds:g} s", retryable=True)
    if isinstance(error, StepError):
        return error
    if isinstance(error, PerdureError):
        return StepError("unavailable" if isinstance(error, SetupError) else "invalid_input", str(error))
    redacted_traceback = step.redact("".join(traceback.format_exception(error)))
    _log.error("step %s of run %s failed unexpectedly:\n%s", step.path, step.run.id, redacted_traceback)
    return StepError("internal", f"{type(error).__name__}: {error}")
