"""`BatchWaiter`: waits for one batch."""

import asyncio
from dataclasses import dataclass

from perdure.batches.controller import BatchController
from perdure.batches.reader import BatchReader
from perdure.batches.reconciler import BatchReconciler
from perdure.executions.waiter import ExecutionWaiter
from perdure.runs.query_throttle import QueryThrottle
from perdure_store.rows import StoredBatch
from perdure_store.store import Store
from perdure_worker.temporal.gateway import WorkflowGateway

_POLL_INTERVAL_SECONDS = 0.15
_RECONCILE_INTERVAL_SECONDS = 15


@dataclass(frozen=True)
class _UnfinishedBatch:
    batch: StoredBatch
    has_runnable_rows: bool


class BatchWaiter(ExecutionWaiter[_UnfinishedBatch]):
    """Polls the store until every row has finished, or the remaining rows are paused or wait for an answer.

    Timers beside a request count as work, as they do for `RunWaiter`.
    """

    def __init__(
        self,
        batch_id: str,
        store: Store,
        gateway: WorkflowGateway,
        reader: BatchReader,
        controller: BatchController,
        reconciler: BatchReconciler,
    ) -> None:
        super().__init__(
            first_reconcile_seconds=_RECONCILE_INTERVAL_SECONDS, reconcile_interval_seconds=_RECONCILE_INTERVAL_SECONDS
        )
        self._batch_id = batch_id
        self._store = store
        self._gateway = gateway
        self._reader = reader
        self._controller = controller
        self._reconciler = reconciler
        self._query_throttle = QueryThrottle()

    async def _load_unfinished_state(self) -> _UnfinishedBatch | None:
        progress = await self._store.batch_rows.get_progress(self._batch_id)
        if not progress.has_unfinished_rows:
            return None
        return _UnfinishedBatch(await self._reader.get_batch(self._batch_id), progress.has_runnable_rows)

    async def _take_over(self, state: _UnfinishedBatch) -> None:
        await self._controller.take_over(state.batch)

    async def _is_blocked(self, state: _UnfinishedBatch) -> bool:
        if state.batch.pause is None and state.has_runnable_rows:
            self._query_throttle.reset()
            return False
        if not self._query_throttle.try_acquire():
            return False
        chunk_ids = await self._store.batch_rows.list_unfinished_workflows(self._batch_id)
        return await self._gateway.are_chunks_stalled(chunk_ids, requires_idle=not self._reader.is_for_server)

    async def _reconcile(self, state: _UnfinishedBatch) -> None:
        await self._reconciler.reconcile(state.batch)
        await self._reconciler.unblock_chunks(state.batch)

    async def _wait_for_change(self, state: _UnfinishedBatch, seconds_until_reconcile: float) -> None:
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
