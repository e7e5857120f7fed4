"""Checking that the store still allows a run's workflow to continue.

The store is ahead of the workflow after a Temporal reset, or when Temporal's database is restored from a backup.
"""

from temporalio import activity

from perdure_activities.runtime.failures import to_application_error
from perdure_flow.contracts.payloads import RUN_CANCELLED, RUN_ENDED, Failure
from perdure_store.rows import StoredRunState


def check_run_state(run_id: str, run_state: StoredRunState | None, *, is_compensation: bool) -> StoredRunState:
    """Return `run_state`, or raise the error that ends or cancels the workflow."""
    if run_state is None:
        message = f"run {run_id} is not in this worker's store"
    elif run_state.finished is not None:
        message = describe_finished_run(run_id, run_state.status)
    elif run_state.workflow != activity.info().workflow_id:
        message = f"run {run_id} now belongs to the workflow {run_state.workflow}"
    elif run_state.is_ending and not is_compensation:
        raise to_application_error(Failure(type=RUN_CANCELLED, message=f"run {run_id} is being cancelled"))
    else:
        return run_state
    raise to_application_error(Failure(type=RUN_ENDED, message=message))


def describe_finished_run(run_id: str, status: str) -> str:
    return (
        f"run {run_id} has already finished as {status}, and a reset cannot reopen it;"
        f" `perdure rerun {run_id}` starts a new run that reuses its finished work"
    )
