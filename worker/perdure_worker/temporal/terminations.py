"""Finding the workflows that Temporal ended without running their code."""

from datetime import UTC, datetime

from temporalio.client import Client

from perdure_worker.temporal.gateway import translate_rpc_errors


async def list_terminated_workflows(client: Client, queue_prefix: str, closed_after: float) -> set[str]:
    """Return the ids of the workflows that were terminated or timed out, and whose task queue has `queue_prefix`."""
    close_time = datetime.fromtimestamp(closed_after, UTC).isoformat()
    query = f"ExecutionStatus IN ('Terminated', 'TimedOut') AND CloseTime > '{close_time}'"
    with translate_rpc_errors():
        return {info.id async for info in client.list_workflows(query) if info.task_queue.startswith(queue_prefix)}
    return set()
