"""Temporal's part in pruning: finding the blobs that histories refer to, and deleting histories."""

import asyncio
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched

from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload, WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from perdure_store.database import Database
from perdure_store.pruner import find_digests

_WORKFLOW_IDS_PER_QUERY = 50


async def find_referenced_digests(client: Client, database: Database, workflow_id: str) -> set[str] | None:
    """Return the blob digests in the histories of `workflow_id` and its open children, or None if it does not exist."""
    handle = client.get_workflow_handle(workflow_id)
    digests: set[str] = set()
    try:
        description = await handle.describe()
        async for event in handle.fetch_history_events():
            for payload in _iterate_payloads(event):
                digests.update(find_digests(database.decrypt(payload.data)))
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        return None
    for child in description.raw_description.pending_children:
        digests |= await find_referenced_digests(client, database, child.workflow_id) or set()
    return digests


async def delete_histories(client: Client, workflow_ids: Sequence[str], started_before: float) -> None:
    """Delete each execution of Perdure's workflows `workflow_ids` that started before the time `started_before`.

    A long run has several executions, and a later run may have reused its id.
    """
    for id_batch in batched(workflow_ids, _WORKFLOW_IDS_PER_QUERY, strict=False):
        query = f"WorkflowId IN ({', '.join(map(json.dumps, id_batch))})"
        executions = [
            WorkflowExecution(workflow_id=info.id, run_id=info.run_id)
            async for info in client.list_workflows(query)
            if info.workflow_type.startswith("perdure.") and info.start_time.timestamp() < started_before
        ]
        await asyncio.gather(*(_delete_execution(client, execution) for execution in executions))


async def _delete_execution(client: Client, execution: WorkflowExecution) -> None:
    request = DeleteWorkflowExecutionRequest(namespace=client.namespace, workflow_execution=execution)
    try:
        await client.workflow_service.delete_workflow_execution(request, retry=True)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise


def _iterate_payloads(message: Message) -> Iterator[Payload]:
    """Yield every payload nested in the protobuf `message`."""
    if isinstance(message, Payload):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is None:
            continue
        children: Iterable[object]
        if isinstance(value, Message):
            children = [value]
        elif field.message_type.GetOptions().map_entry:
            children = value.values()
        else:
            children = value
        for child in children:
            if isinstance(child, Message):
                yield from _iterate_payloads(child)
