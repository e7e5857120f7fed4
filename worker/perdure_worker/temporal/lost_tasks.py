"""Rescheduling of the Temporal tasks that a dead worker had started."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.workflowservice.v1 import ResetStickyTaskQueueRequest
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode

from perdure_worker.temporal.workflow_tasks import WORKER_LOST_MESSAGE, fail_started_workflow_task


async def release_lost_tasks(client: Client, workflow_id: str, is_dead_worker: Callable[[str], bool]) -> None:
    """Fail the started workflow task of `workflow_id`, and the activities whose worker identity `is_dead_worker`.

    Temporal then reschedules them immediately. By itself it would take half a minute to detect the loss.
    """
    with suppress(RPCError):
        execution = WorkflowExecution(workflow_id=workflow_id)
        await client.workflow_service.reset_sticky_task_queue(
            ResetStickyTaskQueueRequest(namespace=client.namespace, execution=execution)
        )
    description = await client.get_workflow_handle(workflow_id).describe()
    await fail_started_workflow_task(client, description.raw_description)

    started_activities = [
        activity
        for activity in description.raw_description.pending_activities
        if activity.state != PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED
    ]
    # A live process may be executing another row of the same workflow.
    dead_workers = set(filter(is_dead_worker, {activity.last_worker_identity for activity in started_activities}))
    lost_ids = [
        activity.activity_id for activity in started_activities if activity.last_worker_identity in dead_workers
    ]
    await asyncio.gather(
        *(_fail_activity(client, workflow_id, description.run_id, activity_id) for activity_id in lost_ids)
    )


async def _fail_activity(client: Client, workflow_id: str, run_id: str, activity_id: str) -> None:
    handle = client.get_async_activity_handle(workflow_id=workflow_id, run_id=run_id, activity_id=activity_id)
    failure = ApplicationError(WORKER_LOST_MESSAGE, type="worker_lost", next_retry_delay=timedelta(milliseconds=1))
    try:
        await handle.fail(failure)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
