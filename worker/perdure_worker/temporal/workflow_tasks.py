"""Failing a workflow task that a dead worker had started, so that its workflow need not wait for the timeout."""

import logging
from collections import OrderedDict
from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto
from google.protobuf.proto_builder import MakeSimpleProtoClass
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import PendingWorkflowTaskState, WorkflowTaskFailedCause
from temporalio.api.failure.v1 import Failure
from temporalio.api.workflowservice.v1 import (
    DescribeNamespaceRequest,
    DescribeWorkflowExecutionResponse,
    GetWorkflowExecutionHistoryReverseRequest,
    RespondWorkflowTaskFailedRequest,
)
from temporalio.client import Client
from temporalio.service import RPCError

WORKER_LOST_MESSAGE = "the worker process died"

# Temporal can fail an activity by its id, but a workflow task only by its token, which died with the worker. These are
# the first five fields of the server's `token.v1.Task` message, in order. The format is not public API.
_TOKEN_FIELDS = OrderedDict[str, int](
    namespace_id=FieldDescriptorProto.TYPE_STRING,
    workflow_id=FieldDescriptorProto.TYPE_STRING,
    run_id=FieldDescriptorProto.TYPE_STRING,
    scheduled_event_id=FieldDescriptorProto.TYPE_INT64,
    attempt=FieldDescriptorProto.TYPE_INT32,
)
_log = logging.getLogger("perdure")


async def fail_started_workflow_task(client: Client, description: DescribeWorkflowExecutionResponse) -> None:
    """Fail the described workflow's started task, if it has one. Temporal then schedules another immediately.

    If the task's worker is alive, it replays the history. If the server rejects the token, the task times out.
    """
    task = description.pending_workflow_task
    if task.state != PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_STARTED:
        return
    info = description.workflow_execution_info
    service = client.workflow_service
    try:
        namespace = await service.describe_namespace(DescribeNamespaceRequest(namespace=client.namespace), retry=True)
        if task.attempt == 1:
            scheduled_event_id = await _find_scheduled_event_id(client, info.execution)
        else:
            scheduled_event_id = info.history_length + 1  # A retried task's events are written only when it completes.
        token_class: Any = MakeSimpleProtoClass(_TOKEN_FIELDS)
        token = token_class(
            namespace_id=namespace.namespace_info.id,
            workflow_id=info.execution.workflow_id,
            run_id=info.execution.run_id,
            scheduled_event_id=scheduled_event_id,
            attempt=task.attempt,
        )
        request = RespondWorkflowTaskFailedRequest(
            namespace=client.namespace,
            task_token=token.SerializeToString(),
            cause=WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_FORCE_CLOSE_COMMAND,
            failure=Failure(message=WORKER_LOST_MESSAGE),
            identity=client.identity,
        )
        await service.respond_workflow_task_failed(request, retry=True)
    except RPCError as error:
        _log.debug("could not fail the workflow task of %s: %s", info.execution.workflow_id, error.message)


async def _find_scheduled_event_id(client: Client, execution: WorkflowExecution) -> int:
    """Return the id of the started task's scheduled event. Its started event is the last in the history."""
    request = GetWorkflowExecutionHistoryReverseRequest(
        namespace=client.namespace, execution=execution, maximum_page_size=1
    )
    response = await client.workflow_service.get_workflow_execution_history_reverse(request, retry=True)
    return response.history.events[0].workflow_task_started_event_attributes.scheduled_event_id
