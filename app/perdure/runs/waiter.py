"""`RunWaiter`: waits for one run."""

import asyncio
import random
import time
from contextlib import suppress

from perdure.executions.liveness import WorkerLiveness
from perdure.executions.waiter import ExecutionWaiter
from perdure.records import Request, RunRecord
from perdure.runs.controller import RunController
from perdure.runs.query_throttle import QueryThrottle
from perdure.runs.reader import RunReader
from perdure.runs.reconciler import RunReconciler
from perdure_store.rows import StoredRun
from perdure_worker.temporal.gateway import WorkflowGateway

RECONCILE_INTERVAL_SECONDS = 10
_HOST_CHECK_INTERVAL_SECONDS = 0.5


class RunWaiter(ExecutionWaiter[StoredRun]):
    """Sleeps on `status_changed`, which the store sets when the run finishes or starts to wait for an answer.

    A waiting run is not blocked while it has a `sleep` or a retry pending, since this process may be its only worker.
    A server does not exit when its caller stops waiting, so it responds without waiting for those timers.
    """

    def __init__(
        self,
        run_id: str,
        status_changed: asyncio.Event,
        gateway: WorkflowGateway,
        liveness: WorkerLiveness,
        reader: RunReader,
        controller: RunController,
        reconciler: RunReconciler,
    ) -> None:
        super().__init__(
            # The jitter keeps runs that start together from being reconciled together.
            first_reconcile_seconds=RECONCILE_INTERVAL_SECONDS * random.uniform(0.5, 1),
            reconcile_interval_seconds=RECONCILE_INTERVAL_SECONDS,
        )
        self._run_id = run_id
        self._status_changed = status_changed
        self._gateway = gateway
        self._liveness = liveness
        self._reader = reader
        self._controller = controller
        self._reconciler = reconciler
        self._query_throttle = QueryThrottle()
        self._record: RunRecord | None = None

    async def wait_for_record(self, *, through_requests: bool) -> RunRecord:
        """Wait, and return the record in which the run was finished or blocked. A later read might differ."""
        await self.wait(through_requests=through_requests)
        assert self._record is not None
        return self._record

    async def _load_unfinished_state(self) -> StoredRun | None:
        run = await self._reader.get_run(self._run_id)
        if run.finished is None:
            return run
        self._record = await self._reader.build_record(run)
        return None

    async def _take_over(self, run: StoredRun) -> None:
        await self._controller.take_over(run)

    async def _is_blocked(self, run: StoredRun) -> bool:
        if run.status == "running" and await self._reader.find_batch_pause(run) is not None:
            if not await self._gateway.is_row_stalled(run.workflow, run.id):
                return False
            self._record = await self._reader.build_record(await self._reader.get_run(run.id))
            return True
        if run.status not in ("waiting", "paused"):
            self._query_throttle.reset()
            return False
        # The workflow is queried because the store does not reflect timers and signals that no worker has processed.
        is_idle = self._gateway.is_run_waiting if self._reader.is_for_server else self._gateway.is_run_idle
        if not self._query_throttle.try_acquire() or not await is_idle(run.workflow, run.id):
            return False
        self._record = await self._reader.build_record(await self._reader.get_run(run.id))
        if self._record.status == "paused":
            return True
        # An expired request does not block the run, because its timer is about to fire.
        return self._record.status == "waiting" and not any(map(_is_expired, self._record.requests))

    async def _reconcile(self, run: StoredRun) -> None:
        await self._reconciler.reconcile(run)
        await self._reconciler.unblock(run)

    async def _wait_for_change(self, run: StoredRun, seconds_until_reconcile: float) -> None:
        has_other_host = run.host is not None and not self._liveness.is_local_host(run.host)
        with suppress(TimeoutError):
            async with asyncio.timeout(
                _HOST_CHECK_INTERVAL_SECONDS if has_other_host or run.batch else seconds_until_reconcile
            ):
                await self._status_changed.wait()
        self._status_changed.clear()


def _is_expired(request: Request) -> bool:
    return request.expires is not None and request.expires.timestamp() < time.time()
