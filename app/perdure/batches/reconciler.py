"""Comparing a stored batch with its workflows in Temporal, and repairing any difference.

A chunk is a child workflow that executes some of the batch's rows.
"""

import asyncio
import math

from perdure.runs.reconciler import LOST_WORKFLOW_MESSAGE, RunReconciler, is_undo_workflow
from perdure_store.rows import StoredBatch
from perdure_store.store import Store
from perdure_worker.settings import Settings
from perdure_worker.temporal.gateway import WorkflowDescription, WorkflowGateway
lazy from perdure_workflows.batch_workflow import BatchState

_CHUNKS_ON_SHARED_QUEUE = 6
_MAX_CHUNK_WIDTH = 100
"""The maximum concurrency of a chunk. A wider chunk shares each workflow task among more calls, but each of its calls
costs the server more."""
_MAX_CHUNK_WIDTH_ON_CLUSTER = 50
"""A server with default settings fails a workflow task during which 100 results arrive."""


class BatchReconciler:
    def __init__(
        self, settings: Settings, store: Store, gateway: WorkflowGateway, run_reconciler: RunReconciler
    ) -> None:
        self._settings = settings
        self._store = store
        self._gateway = gateway
        self._run_reconciler = run_reconciler

    async def check_cluster(self, batch: StoredBatch) -> None:
        """Raise Conflict if the batch was started on another cluster."""
        cluster = await self._gateway.get_cluster()
        cluster.check_access(batch.id, batch.cluster)

    async def reconcile(self, batch: StoredBatch) -> None:
        """Fail the unfinished rows of chunks that have ended, and start the batch's workflow if rows are pending."""
        await self.check_cluster(batch)
        await self.fail_rows_of_ended_chunks(batch)
        cluster = await self._gateway.get_cluster()
        if batch.cluster != str(cluster):
            await self._store.batches.set_cluster(batch.id, str(cluster))
        if await self._store.batch_rows.has_pending(batch.id):
            state = BatchState(id=batch.id, concurrency=batch.concurrency, width=self._get_chunk_width(batch))
            await self._gateway.start_batch(batch.flow, batch.queue, state)

    async def unblock_chunks(self, batch: StoredBatch) -> None:
        """Call `RunReconciler.unblock` for each chunk. Any one of a chunk's runs identifies its workflow."""
        for chunk_id in await self._store.batch_rows.list_unfinished_workflows(batch.id):
            for run in await self._store.batch_rows.list_unfinished_runs(batch.id, chunk_id, limit=1):
                await self._run_reconciler.unblock(run)

    async def fail_rows_of_ended_chunks(self, batch: StoredBatch) -> None:
        """Fail the unfinished rows of each chunk that has ended in Temporal, or that Temporal has lost."""
        for chunk_id in await self._store.batch_rows.list_unfinished_workflows(batch.id):
            workflow = await self._gateway.describe(chunk_id)
            if workflow is None or not workflow.is_in_progress:
                await self._reconcile_stopped_chunk(batch.id, chunk_id, workflow)

    async def _reconcile_stopped_chunk(
        self, batch_id: str, chunk_id: str, workflow: WorkflowDescription | None
    ) -> None:
        runs = await self._store.batch_rows.list_unfinished_runs(batch_id, chunk_id)
        if is_undo_workflow(chunk_id):
            for run in runs:
                await self._run_reconciler.reconcile(run, is_abandoned=True)
            return
        if workflow is not None:
            message = f"the workflow of its rows was {workflow.status} in Temporal"
        elif await self._is_chunk_starting(batch_id, chunk_id):
            return
        else:
            message = LOST_WORKFLOW_MESSAGE
        await asyncio.gather(*(self._run_reconciler.finish_record(run, "failed", message) for run in runs))
        await self._gateway.release_chunk(batch_id, chunk_id)

    async def _is_chunk_starting(self, batch_id: str, chunk_id: str) -> bool:
        """Return whether the batch's running workflow has claimed the chunk's rows, and is about to start it."""
        batch_workflow = await self._gateway.describe(batch_id)
        if batch_workflow is None or batch_workflow.is_closed:
            return False
        if not await self._store.batch_rows.has_chunk_begun(chunk_id):
            return True
        return await self._gateway.describe(chunk_id) is not None

    def _get_chunk_width(self, batch: StoredBatch) -> int:
        max_width = _MAX_CHUNK_WIDTH if self._settings.cluster is None else _MAX_CHUNK_WIDTH_ON_CLUSTER
        min_chunk_count = _CHUNKS_ON_SHARED_QUEUE if batch.host is None else 1
        return min(math.ceil(batch.concurrency / min_chunk_count), max_width)
