"""Operations on a workflow through Temporal's own API, as an operator would perform them."""

import asyncio
import uuid

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest

import perdure


def call_temporal(operation, **client_options):
    """Return the result of `await operation(temporal_client)`."""

    async def main():
        async with perdure.AsyncClient(**client_options) as client:
            return await operation((await client.session.get_connection()).client)

    return asyncio.run(main())


def terminate_workflow(workflow_id):
    call_temporal(lambda temporal: temporal.get_workflow_handle(workflow_id).terminate())


def describe_workflow(workflow_id):
    return call_temporal(lambda temporal: temporal.get_workflow_handle(workflow_id).describe())


def fetch_last_event(workflow_id):
    return call_temporal(lambda temporal: temporal.get_workflow_handle(workflow_id).fetch_history()).events[-1]


def reset_workflow(workflow_id, task_index=0):
    """Reset to one of the completed workflow tasks, by default the first."""

    async def reset(temporal):
        history = await temporal.get_workflow_handle(workflow_id).fetch_history()
        tasks = [event for event in history.events if event.HasField("workflow_task_completed_event_attributes")]
        request = ResetWorkflowExecutionRequest(
            namespace=temporal.namespace,
            workflow_execution=WorkflowExecution(workflow_id=workflow_id),
            workflow_task_finish_event_id=tasks[task_index].event_id,
            request_id=str(uuid.uuid4()),
        )
        await temporal.workflow_service.reset_workflow_execution(request)

    call_temporal(reset)
