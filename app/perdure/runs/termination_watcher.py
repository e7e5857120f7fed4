"""`TerminationWatcher`: finishes the records of work that Temporal terminated while no client was waiting for it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from perdure.batches.reconciler import BatchReconciler
from perdure.runs.reconciler import RunReconciler
from perdure_flow.errors import Conflict
from perdure_store.store import Store
from perdure_worker.temporal.connection import TemporalConnection
from perdure_worker.temporal.terminations import list_terminated_workflows

POLL_INTERVAL_SECONDS = 15
_OVERLAP_SECONDS = 300
"""Each query repeats this much of the previous one, since Temporal's index lags and its clock may differ."""
_logger = logging.getLogger("perdure")


class TerminationWatcher:
    """It makes one query per interval, however many runs are unfinished."""

    def __init__(
        self,
        store: Store,
        get_connection: Callable[[], Awaitable[TemporalConnection]],
        run_reconciler: RunReconciler,
        batch_reconciler: BatchReconciler,
    ) -> None:
        self._store = store
        self._get_connection = get_connection
        self._run_reconciler = run_reconciler
        self._batch_reconciler = batch_reconciler

    async def watch(self, queue_prefix: str) -> None:
        """Watch the task queues with `queue_prefix` until cancelled. A recurring error is logged once."""
        closed_after = 0.0
        previous_message = None
        while True:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            start_time = time.time()
            try:
                await self.reconcile_terminated(queue_prefix, closed_after)
            except Exception as error:
                if str(error) != previous_message:
                    _logger.warning("cannot look for terminated workflows: %s", error)
                previous_message = str(error)
            else:
                closed_after = start_time - _OVERLAP_SECONDS
                previous_message = None

    async def reconcile_terminated(self, queue_prefix: str, closed_after: float) -> None:
        connection = await self._get_connection()
        workflow_ids = await list_terminated_workflows(connection.client, queue_prefix, closed_after)
        # The id of a chunk, or of a workflow of pending undos, starts with that of its batch or run.
        for execution_id in {workflow_id.partition("/")[0] for workflow_id in workflow_ids}:
            with suppress(Conflict):  # The id now belongs to work on another cluster.
                await self._reconcile_execution(execution_id)

    async def _reconcile_execution(self, execution_id: str) -> None:
        if (run := await self._store.runs.get(execution_id)) is not None:
            if run.finished is None:
                await self._run_reconciler.reconcile(run)
        elif (batch := await self._store.batches.get(execution_id)) is not None:
            await self._batch_reconciler.check_cluster(batch)
            await self._batch_reconciler.fail_rows_of_ended_chunks(batch)
