"""The exceptions of workflow code, and their conversion to a `Failure`."""

from temporalio.exceptions import ActivityError, ApplicationError, CancelledError, TimeoutError

from perdure_flow.contracts.payloads import Failure

_MAX_MESSAGE_LENGTH = 1000
_ERROR_TYPES: dict[type, str] = {TimeoutError: "timeout", CancelledError: "cancelled"}


class ExecutionCancelled(Exception):
    """Raised by work that has stopped because its `CancellationToken` was cancelled."""


class ExecutionFailed(Exception):
    """Raised by an activity call, a node or a body that has failed."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


def convert_exception(error: Exception) -> Failure:
    """Return the failure for an exception in workflow code.

    An unexpected exception becomes an `internal` failure and ends the run. If it propagated, Temporal would retry the
    workflow task indefinitely.
    """
    if isinstance(error, ExecutionFailed):
        return error.failure
    return Failure(type="internal", message=repr(error)[:_MAX_MESSAGE_LENGTH])


def convert_activity_error(error: BaseException) -> Failure:
    """Return the failure that an activity raised, or one that describes Temporal's error."""
    cause = error.cause if isinstance(error, ActivityError) and error.cause else error
    if isinstance(cause, ApplicationError) and cause.details and isinstance(cause.details[0], dict):
        return Failure(**{"type": cause.type or "internal", "message": cause.message, **cause.details[0]})
    return Failure(type=_ERROR_TYPES.get(type(cause), "internal"), message=str(cause)[:_MAX_MESSAGE_LENGTH])
