"""`WorkflowGateway`: every call that the client makes to Temporal.

The SDK is imported lazily, because a client that only reads the store never connects.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

lazy from temporalio.api.common.v1 import WorkflowExecution
lazy from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, GetWorkflowExecutionHistoryReverseRequest
lazy from temporalio.client import Client, WorkflowHandle, WorkflowQueryFailedError
lazy from temporalio.common import SearchAttributeKey, SearchAttributePair, TypedSearchAttributes, WorkflowIDReusePolicy
lazy from temporalio.exceptions import WorkflowAlreadyStartedError
lazy from temporalio.service import RPCError, RPCStatusCode

from perdure_flow.errors import SetupError
from perdure_worker.embedded import temporal_server
from perdure_worker.settings import Settings
from perdure_worker.temporal.cluster import Cluster
lazy from perdure_flow.contracts.payloads import Packed, ResumeRequest
lazy from perdure_flow.contracts.plan import Plan
lazy from perdure_store.database import Database
lazy from perdure_worker.temporal import histories, wake_times
lazy from perdure_worker.temporal.connection import TemporalConnection
lazy from perdure_workflows.batch_workflow import BATCH_WORKFLOW, BatchState
lazy from perdure_workflows.run_workflow import RUN_WORKFLOW
lazy from perdure_workflows.runtime.activity_scheduler import HOSTED_TASK_TIMEOUT, TASK_TIMEOUT
lazy from perdure_workflows.state import RunState

_RUN_QUERY_TIMEOUT = timedelta(seconds=5)
_CHUNK_QUERY_TIMEOUT = timedelta(seconds=10)
_MAX_CONCURRENT_RUN_QUERIES = 16
"""Without a limit, the queries of many runs that pause together would all time out, and be sent again."""
_RECENT_EVENT_COUNT = 10
_DEADLOCK_ERROR_CODE = "TMPRL1101"
_PROBE_WORKFLOW_ID = "perdure health check"
_logger = logging.getLogger("perdure")


@dataclass(frozen=True)
class WorkflowDescription:
    """The latest execution of a workflow. Times are Unix timestamps."""

    workflow_id: str
    temporal_run_id: str
    status: str
    """Temporal's status in lower case, with spaces: `running`, `timed out`, `canceled` and so on."""
    start_time: float
    close_time: float | None
    workflow_task_attempt: int

    @property
    def is_closed(self) -> bool:
        return self.close_time is not None

    @property
    def is_in_progress(self) -> bool:
        """Whether this execution is running, or has continued as a new one."""
        return self.status in ("running", "continued as new")


@contextmanager
def translate_rpc_errors() -> Iterator[None]:
    """Raise SetupError for a failed RPC. Suppress NOT_FOUND: the reconcilers report a missing or closed workflow."""
    try:
        yield
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise SetupError(_format_rpc_error(error)) from None


def _format_rpc_error(error: RPCError) -> str:
    return f"Temporal RPC failed with {error.status.name}: {error.message}"


class WorkflowGateway:
    """Starts, signals, queries and describes workflows.

    `get_connection` is first awaited by the first RPC, and may start the embedded server.
    """

    def __init__(self, settings: Settings, get_connection: Callable[[], Awaitable[TemporalConnection]]) -> None:
        self._settings = settings
        self._get_connection = get_connection
        self._cluster: Cluster | None = None
        self._cluster_lock = asyncio.Lock()
        self._query_slots = asyncio.Semaphore(_MAX_CONCURRENT_RUN_QUERIES)

    def is_server_running(self) -> bool:
        """Return whether an RPC can be made without starting the embedded server."""
        return self._settings.cluster is not None or temporal_server.find_running(self._settings.home) is not None

    async def get_cluster(self) -> Cluster:
        async with self._cluster_lock:
            if self._cluster is None:
                self._cluster = await self._identify_cluster()
            return self._cluster

    async def start_run(self, workflow_id: str, task_queue: str, state: RunState, plan: Plan) -> None:
        """Start a run's workflow, unless it is already running."""
        await self._start_workflow(
            RUN_WORKFLOW, workflow_id, state.flow, task_queue, args=[state, plan], request_eager_start=True
        )

    async def start_batch(self, flow_name: str, task_queue: str, state: BatchState) -> None:
        """Start a batch's workflow if it is not running, and signal it to look for pending rows."""
        await self._start_workflow(
            BATCH_WORKFLOW,
            state.id,
            flow_name,
            task_queue,
            args=[state],
            start_signal="rescan",
            start_signal_args=[state.concurrency, state.width],
        )

    async def describe(self, workflow_id: str) -> WorkflowDescription | None:
        """Return the workflow's latest execution, or None if Temporal has none."""
        handle = await self._get_handle(workflow_id)
        with translate_rpc_errors():
            description = await handle.describe()
            if description.status is not None:
                return WorkflowDescription(
                    workflow_id=workflow_id,
                    temporal_run_id=description.run_id,
                    status=description.status.name.lower().replace("_", " "),
                    start_time=description.start_time.timestamp(),
                    close_time=description.close_time.timestamp() if description.close_time else None,
                    workflow_task_attempt=description.raw_description.pending_workflow_task.attempt,
                )
        return None

    async def find_wake_time(self, workflow_id: str) -> float:
        """Return the time at which the workflow next needs a worker, unless it is signalled before then."""
        client = await self._get_client()
        try:
            return await wake_times.find_wake_time(client, workflow_id)
        except RPCError as error:
            raise SetupError(_format_rpc_error(error)) from None

    async def check_available(self) -> None:
        """Raise SetupError unless Temporal can look up a workflow, which involves its database."""
        await self.describe(_PROBE_WORKFLOW_ID)

    async def cancel(self, workflow_id: str) -> None:
        handle = await self._get_handle(workflow_id)
        with translate_rpc_errors():
            await handle.cancel()

    async def terminate(self, workflow_id: str, reason: str) -> None:
        handle = await self._get_handle(workflow_id)
        with translate_rpc_errors():
            await handle.terminate(reason=reason)

    async def cancel_chunk_run(self, chunk_id: str, run_id: str) -> None:
        """Cancel one run of a workflow that executes several."""
        await self._signal(chunk_id, "cancel_run", run_id)

    async def send_answer(self, workflow_id: str, request_id: str, answer: dict[str, Any]) -> None:
        signal_name = "approve" if answer["approved"] else "reject"
        await self._signal(workflow_id, signal_name, {**answer, "request": request_id})

    async def release_chunk(self, batch_id: str, chunk_id: str) -> None:
        """Return to a batch the slots of a chunk that ended without releasing them."""
        await self._signal(batch_id, "release", chunk_id, 0, True)

    async def unpause_chunk(self, chunk_id: str, epoch: int) -> None:
        await self._signal(chunk_id, "go_on", epoch)

    async def pause_chunk(self, chunk_id: str, epoch: int) -> None:
        await self._signal(chunk_id, "pause_rows", epoch)

    async def pause_run(self, workflow_id: str, run_id: str, reason: str) -> None:
        await self._signal(workflow_id, "pause", reason, run_id)

    async def resume_runs(self, workflow_id: str, request: ResumeRequest) -> None:
        await self._signal(workflow_id, "resume", request)

    async def skip_step(self, workflow_id: str, run_id: str, path: str, output: Packed) -> None:
        await self._signal(workflow_id, "skip", run_id, path, output)

    async def is_run_waiting(self, workflow_id: str, run_id: str) -> bool:
        """Return whether the run is paused or waits for an answer, with no step in progress."""
        return run_id in await self._query_run_ids(workflow_id, "waiting")

    async def is_run_idle(self, workflow_id: str, run_id: str) -> bool:
        """Return whether the run is waiting, and has no `sleep` or retry pending and no timer due."""
        return run_id in await self._query_run_ids(workflow_id, "idle", time.time())

    async def is_row_stalled(self, chunk_id: str, run_id: str) -> bool:
        """Return whether a row of a paused batch has stopped. Return False if the query fails."""
        handle = await self._get_handle(chunk_id)
        with suppress(RPCError, WorkflowQueryFailedError):
            return bool(await handle.query("row_stalled", run_id, rpc_timeout=_RUN_QUERY_TIMEOUT))
        return False

    async def are_chunks_stalled(self, chunk_ids: Sequence[str], *, requires_idle: bool = False) -> bool:
        """Return whether there are chunks and none can make progress. Return False if a query fails.

        With `requires_idle`, the timers that `is_run_idle` considers count as progress.
        """
        now = time.time() if requires_idle else None
        handles = [await self._get_handle(chunk_id) for chunk_id in chunk_ids]
        with suppress(RPCError, WorkflowQueryFailedError):
            queries = (handle.query("stalled", now, rpc_timeout=_CHUNK_QUERY_TIMEOUT) for handle in handles)
            results = await asyncio.gather(*queries)
            return bool(results) and all(results)
        return False

    async def list_blocking_requests(self, workflow_id: str) -> dict[str, list[str]]:
        """Return the ids of the requests that the workflow waits for, by run id.

        Return none if the query fails, or if it would wait for other queries. The caller repeats it periodically.
        """
        handle = await self._get_handle(workflow_id)
        request_ids_by_run: dict[str, list[str]] = {}
        with suppress(RPCError, WorkflowQueryFailedError):
            if not self._query_slots.locked():
                async with self._query_slots:
                    request_ids_by_run = await handle.query("blocking_requests", rpc_timeout=_RUN_QUERY_TIMEOUT)
        return request_ids_by_run

    async def find_workflow_task_failure(self, workflow: WorkflowDescription) -> str | None:
        """Return the message of a workflow task that failed after the last completed one. Ignore deadlock timeouts."""
        client = await self._get_client()
        request = GetWorkflowExecutionHistoryReverseRequest(
            namespace=client.namespace,
            execution=WorkflowExecution(workflow_id=workflow.workflow_id, run_id=workflow.temporal_run_id),
            maximum_page_size=_RECENT_EVENT_COUNT,
        )
        with translate_rpc_errors():
            response = await client.workflow_service.get_workflow_execution_history_reverse(request)
            for event in response.history.events:
                if event.HasField("workflow_task_completed_event_attributes"):
                    break
                message = event.workflow_task_failed_event_attributes.failure.message
                if message and _DEADLOCK_ERROR_CODE not in message:
                    return message
        return None

    async def find_referenced_digests(self, workflow_id: str, database: Database) -> set[str] | None:
        """Return the blob digests in the histories of a workflow and its open children, or None if it has none."""
        client = await self._get_client()
        with translate_rpc_errors():
            return await histories.find_referenced_digests(client, database, workflow_id)
        return None

    async def delete_histories(self, workflow_ids: Sequence[str], started_before: float) -> None:
        """Delete the workflows' histories. A failed RPC is only logged, because histories also expire."""
        client = await self._get_client()
        try:
            await histories.delete_histories(client, workflow_ids, started_before)
        except RPCError as error:
            _logger.warning("Temporal keeps its histories until they expire: %s", error.message)

    async def _start_workflow(
        self, workflow_type: str, workflow_id: str, flow_name: str, task_queue: str, **options: Any
    ) -> None:
        connection = await self._get_connection()
        search_attributes = []
        if connection.has_flow_attribute:
            key = SearchAttributeKey.for_keyword(temporal_server.FLOW_ATTRIBUTE)
            search_attributes.append(SearchAttributePair(key, flow_name))
        try:
            await connection.client.start_workflow(
                workflow_type,
                id=workflow_id,
                task_queue=task_queue,
                task_timeout=HOSTED_TASK_TIMEOUT if self._settings.shared_queue is None else TASK_TIMEOUT,
                # The store decides whether an id is in use, so an id that was pruned there can be used again.
                id_reuse_policy=WorkflowIDReusePolicy.ALLOW_DUPLICATE,
                search_attributes=TypedSearchAttributes(search_attributes),
                static_summary=flow_name,
                **options,
            )
        except WorkflowAlreadyStartedError:
            pass
        except RPCError as error:
            advice = f"{workflow_id} is stored and may still start; use `resume` to make sure that it does"
            raise SetupError(f"{_format_rpc_error(error)}\n{advice}") from None

    async def _identify_cluster(self) -> Cluster:
        client = await self._get_client()
        try:
            request = DescribeNamespaceRequest(namespace=client.namespace)
            response = await client.workflow_service.describe_namespace(request, retry=True)
        except RPCError as error:
            raise SetupError(f"cannot use Temporal's namespace {client.namespace}: {error.message}") from None
        # The description is stored and compared, so its wording must not change.
        if self._settings.cluster is None:
            description = f"the embedded Temporal server of {self._settings.home}"
        else:
            description = f"the Temporal namespace {client.namespace} at {self._settings.cluster['target_host']}"
        return Cluster(response.namespace_info.id, description)

    async def _query_run_ids(self, workflow_id: str, query_name: str, *arguments: object) -> list[str]:
        """Return the result of the query, or no ids if it fails."""
        handle = await self._get_handle(workflow_id)
        with suppress(RPCError, WorkflowQueryFailedError):
            async with self._query_slots:
                return list(await handle.query(query_name, args=arguments, rpc_timeout=_RUN_QUERY_TIMEOUT))
        return []

    async def _signal(self, workflow_id: str, signal_name: str, *arguments: object) -> None:
        handle = await self._get_handle(workflow_id)
        with translate_rpc_errors():
            await handle.signal(signal_name, args=arguments)

    async def _get_handle(self, workflow_id: str) -> WorkflowHandle[Any, Any]:
        client = await self._get_client()
        return client.get_workflow_handle(workflow_id)

    async def _get_client(self) -> Client:
        connection = await self._get_connection()
        return connection.client
